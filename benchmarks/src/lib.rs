//! Measures distlock beside the locks that people use on each store.
