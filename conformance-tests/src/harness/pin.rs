//! Pins which cases a set-up skips, by what it lacks.

use anyhow::{Result, ensure};

use crate::case::{Ability, Need};
use crate::{Context, Hook};

/// What a set-up is said to lack.
pub(super) struct Pin(Vec<Need>);

impl Pin {
    pub(super) fn new(abilities: &[Ability], hooks: &[Hook]) -> Self {
        let abilities = abilities.iter().copied().map(Need::Has);
        Self(
            abilities
                .chain(hooks.iter().copied().map(Need::With))
                .collect(),
        )
    }

    /// Requires the set-up to lack what is pinned, and nothing else that is `needed`.
    pub(super) async fn check(self, cx: Context, needed: Vec<Need>) -> Result<()> {
        let (mut lost, mut gained) = (Vec::new(), Vec::new());
        for &need in needed.iter().chain(&self.0) {
            let objection = cx.subject.objection(&[need], cx.namespace()).await?;
            let differences = match (objection.is_some(), self.0.contains(&need)) {
                // The one follows from having tickets, and the target itself declares the other.
                _ if matches!(need, Need::NoTickets | Need::Outside) => continue,
                (true, false) => &mut lost,
                (false, true) => &mut gained,
                _ => continue,
            };
            if !differences.contains(&need) {
                differences.push(need);
            }
        }
        ensure!(
            lost.is_empty(),
            "cases are skipped for want of {lost:?}, which Target::lacks does not list"
        );
        ensure!(
            gained.is_empty(),
            "Target::lacks lists {gained:?}, which the set-up has"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use distlock_core::MemoryStore;

    use super::*;
    use crate::Fixture;
    use crate::subject::{Subject, boxed};

    struct WithoutHooks;

    #[async_trait::async_trait]
    impl Fixture for WithoutHooks {
        async fn url(&self, _namespace: &str) -> Result<String> {
            Ok("memory://".into())
        }
    }

    #[tokio::test]
    async fn a_pin_must_list_what_is_lacking_and_no_more() -> Result<()> {
        let connect = boxed(|_| async { Ok(Arc::new(MemoryStore::new()) as _) });
        let subject = Subject::new(connect, Arc::new(WithoutHooks), true);
        let cx = Context::new(subject, "pin".into()).await?;
        let check = |pin: Pin| {
            pin.check(
                cx.clone(),
                vec![Need::Has(Ability::Fair), Need::With(Hook::Link)],
            )
        };
        check(Pin::new(&[], &[Hook::Link])).await?;
        let lost = check(Pin::new(&[], &[])).await.unwrap_err();
        assert!(lost.to_string().contains("want of [With(Link)]"), "{lost}");
        let gained = check(Pin::new(&[Ability::Fair], &[Hook::Link])).await;
        assert!(gained.is_err_and(|error| error.to_string().contains("lists [Has(Fair)]")));
        Ok(())
    }
}
