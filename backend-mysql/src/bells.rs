//! Named locks as bells, which tell a waiter at once that the claim ahead of it has left.
//!
//! A client takes a `GET_LOCK` for each of its claims, and lets go of it after the release has
//! committed. Bells decide nothing: a woken waiter reads the rows, and the poll covers for a bell
//! that is missing or late.

use std::collections::HashSet;

use distlock_core::backend::ClaimId;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::connection::Packet;
use crate::layout::comma_separated;

/// Each costs the server memory, and on MariaDB a little time in every statement.
const MAX_BELLS: usize = 1024;

/// The bells that one connection holds.
#[derive(Debug, Default)]
pub(crate) struct Bells(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    held: HashSet<ClaimId>,
    to_ring: Vec<ClaimId>,
    runtime: Option<Handle>,
}

impl Bells {
    /// Starts afresh for a new connection, which belongs to the present runtime.
    pub(crate) fn reset(&self) {
        *self.0.lock() = State {
            runtime: Some(Handle::current()),
            ..State::default()
        };
    }

    pub(crate) fn holds(&self, id: ClaimId) -> bool {
        self.0.lock().held.contains(&id)
    }

    /// Has the packet take a bell for each claim that has none.
    pub(crate) fn hang(&self, ids: impl Iterator<Item = ClaimId>, packet: &mut Packet) {
        let held = &mut self.0.lock().held;
        let new = ids.filter(|&id| held.len() < MAX_BELLS && held.insert(id));
        run(new.map(|id| format!("GET_LOCK({}, 0)", name(id))), packet);
    }

    /// Has the connection's next packet ring a claim's bell. If there is one, returns the runtime
    /// that can send such a packet.
    pub(crate) fn ring_later(&self, id: ClaimId) -> Option<Handle> {
        let mut state = self.0.lock();
        state.held.take(&id)?;
        state.to_ring.push(id);
        state.runtime.clone()
    }

    /// The bells that the next packet should [`ring`].
    pub(crate) fn take_due(&self) -> Vec<ClaimId> {
        std::mem::take(&mut self.0.lock().to_ring)
    }
}

pub(crate) fn ring(ids: &[ClaimId], packet: &mut Packet) {
    run(
        ids.iter().map(|&id| format!("RELEASE_LOCK({})", name(id))),
        packet,
    );
}

/// Has the packet wait until a bell rings, or does not exist, or the time is up.
pub(crate) fn listen(id: ClaimId, seconds: u64, packet: &mut Packet) {
    packet.push(format!(
        "DO GET_LOCK({0}, {seconds}), RELEASE_LOCK({0})",
        name(id)
    ));
}

fn run(calls: impl Iterator<Item = String>, packet: &mut Packet) {
    let calls = comma_separated(calls);
    if !calls.is_empty() {
        packet.push(format!("DO {calls}"));
    }
}

/// At most 64 characters, which leaves no room for a longer prefix.
fn name(id: ClaimId) -> String {
    format!("'dlock:{id}'")
}
