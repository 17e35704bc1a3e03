//! How waiters learn of other processes' releases. Those of their own client wake them directly.

use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{Queue, Scout, async_trait};
use distlock_core::{Name, Result};

use crate::connection::Database;
use crate::layout;

/// Reads the queues of one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Reader {
    pub(crate) database: Arc<Database>,
    pub(crate) namespace: Arc<str>,
}

impl Reader {
    /// The queues of those locks that have rows, by name.
    pub(crate) async fn queues(&self, names: &[Name]) -> Result<Vec<(Name, Queue)>> {
        // Read first, so that a claim is never judged by a later time than its row.
        let now = layout::now();
        let mut connection = self.database.reader().await?;
        let locks = layout::load(&mut connection, &self.namespace, names).await;
        let locks = locks.map_err(|failure| self.database.explain(failure))?;
        let queue = |(name, claims)| (name, Queue::new(claims, now));
        Ok(locks.into_iter().map(queue).collect())
    }
}

#[async_trait]
impl Scout for Reader {
    const BUSY_PAUSE: Duration = Duration::from_millis(1);
    const IDLE_PAUSE: Duration = Duration::from_millis(40);

    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>> {
        let queues = self.queues(&names).await?;
        Ok(queues.into_iter().map(|(_, queue)| queue).collect())
    }
}
