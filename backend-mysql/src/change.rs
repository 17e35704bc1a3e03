//! Puts changes to claims' rows into a packet, with one statement for those that are alike.
//!
//! A statement costs the server more than a row does. With one for each renewal, a client could
//! take locks over twice as fast as it renews them, and so take more than it can keep.

use std::collections::BTreeSet;

use crate::connection::{Outcome, Packet, Position};
use crate::layout::{BY_KEY, Change, NOW};
use crate::read::bytes;

/// Sharing takes three statements, so fewer changes than this each have their own.
const LEAST_TO_SHARE: usize = 4;

/// The changes of one packet, with the number of the job that each belongs to.
#[derive(Default)]
pub(crate) struct Changes<'a> {
    alone: Vec<(Position, usize)>,
    shared: Vec<(Position, Vec<(&'a Change, usize)>)>,
}

impl<'a> Changes<'a> {
    /// Several changes must be pushed inside a transaction.
    pub(crate) fn push_to(&mut self, packet: &mut Packet, mut changes: Vec<(&'a Change, usize)>) {
        // One order for all batches makes deadlocks rare.
        changes.sort_by_key(|&(change, job)| (&change.row, job));
        for alike in changes.chunk_by(|(a, _), (b, _)| a.action == b.action) {
            // The answer to a shared statement has only ids, so those must differ.
            let ids: BTreeSet<_> = alike.iter().map(|(change, _)| change.id).collect();
            if alike.len() >= LEAST_TO_SHARE && ids.len() == alike.len() {
                self.shared.push((push_shared(packet, alike), alike.into()));
                continue;
            }
            for &(change, job) in alike {
                let (action, condition) = (&change.action, change.condition());
                let sql = format_args!("{action} WHERE {condition} AND expires_at > {NOW}");
                self.alone.push((packet.push(sql), job));
            }
        }
    }

    /// The jobs whose change found its row.
    pub(crate) fn matched(self, outcomes: &[Outcome]) -> BTreeSet<usize> {
        let alone = self.alone.into_iter();
        let mut jobs: BTreeSet<_> = alone
            .filter_map(|(at, job)| (outcomes[at].rows_matched > 0).then_some(job))
            .collect();
        for (at, changes) in self.shared {
            let found: BTreeSet<_> = outcomes[at].rows.iter().map(|row| bytes(row, 0)).collect();
            for (change, job) in changes {
                jobs.extend(
                    found
                        .contains(change.id.to_string().as_bytes())
                        .then_some(job),
                );
            }
        }
        jobs
    }
}

/// A statement counts its rows, but does not name them. So a select, whose position this returns,
/// locks them first and gives their ids. Both judge expiry at one moment.
///
/// With the locks' names too, the reply could fill a socket's buffer before the commit.
fn push_shared(packet: &mut Packet, changes: &[(&Change, usize)]) -> Position {
    let conditions = Vec::from_iter(changes.iter().map(|(change, _)| change.condition()));
    let live = format!(
        "({}) AND expires_at > CAST(@distlock_now AS DATETIME(6))",
        conditions.join(" OR ")
    );
    packet.push(format_args!("SET @distlock_now = {NOW}"));
    let select = packet.push(format_args!(
        "SELECT id FROM {BY_KEY} WHERE {live} FOR UPDATE"
    ));
    packet.push(format_args!("{} WHERE {live}", changes[0].0.action));
    select
}
