//! Drives the real command, as a user or a script would.

mod admin;
mod compatibility;
mod container;
mod cron;
mod jobs;
mod moving;
mod protection;
mod recipes;
mod shell;
mod signals;
mod stores;
mod terminal;
mod tickets;
