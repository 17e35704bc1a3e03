//! Drives the real command, as a user or a script would.

mod admin;
mod compatibility;
mod jobs;
mod protection;
mod shell;
mod stores;
mod terminal;
