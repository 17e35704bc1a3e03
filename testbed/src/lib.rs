//! Starts the servers that distlock is tested and measured against.
