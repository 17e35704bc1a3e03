//! The PostgreSQL backend of distlock.
