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
    schema: Option<String>,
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
            schema: None,
        }
    }

    /// Sets [`schema`](Self::schema).
    #[must_use]
    pub fn with_schema(mut self, schema: &str) -> Self {
        self.schema = Some(schema.to_owned());
        self
    }

    /// Whether the two are known to name the same locks.
    pub fn is_same_store(&self, other: &Self) -> bool {
        (&self.kind, &self.namespace) == (&other.kind, &other.namespace)
            && (self.addresses.iter()).any(|address| other.addresses.contains(address))
    }

    /// The namespace, if it has one.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// An address for each server given.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// The store's name.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The SQL schema that has the store's tables, so that a fence can find them from the
    /// application's own connection. Tickets go by the addresses alone.
    pub fn schema(&self) -> Option<&str> {
        self.schema.as_deref()
    }
}
