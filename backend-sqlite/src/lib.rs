//! The SQLite backend of distlock, for processes on one host.
