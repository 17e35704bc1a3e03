//! What all of a store's requests share.

use std::sync::Arc;

use crate::layout::Layout;
use crate::options::Options;
use crate::pool::Pool;
use crate::released_locks::ReleasedLocks;

pub(crate) struct Context {
    pub(crate) options: Arc<Options>,
    pub(crate) layout: Layout,
    pub(crate) pool: Pool,
    pub(crate) released_locks: ReleasedLocks,
}
