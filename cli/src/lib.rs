//! The distlock command: run a job under a distributed lock.
