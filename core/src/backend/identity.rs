//! How a ticket tells one store from another.

/// Which store this is, as far as its settings tell.
///
/// It only explains why a [`Ticket`](crate::Ticket)'s claims were not found. A ticket whose claims
/// are there works whatever the identity, since one store can have many addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreIdentity {
    pub(crate) kind: String,
    pub(crate) namespace: Option<String>,
    pub(crate) addresses: Vec<String>,
}

impl StoreIdentity {
    /// `kind` is the store's name, such as `Redis`.
    ///
    /// There is an address for each server given. It has whatever else selects the locks, such as a
    /// database, and no login or other option. Clients that share any address use the same store.
    pub fn new(
        kind: &str,
        namespace: Option<&str>,
        addresses: impl IntoIterator<Item = String>,
    ) -> Self {
        Self {
            kind: kind.to_owned(),
            namespace: namespace.map(str::to_owned),
            addresses: addresses.into_iter().collect(),
        }
    }
}
