//! Programs to copy: distlock at work.
