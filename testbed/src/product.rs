//! The programs that we run, and the images that hold them.

/// What `scripts/images` builds. It holds every product.
pub(crate) const BUILT_IMAGE: &str = "distlock-testbed:2";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Product {
    Redis,
    Valkey,
    Mysql,
    Mariadb,
    Postgres,
    /// With PostgreSQL beside it.
    Pgbouncer,
    Etcd,
    Zookeeper,
    Curator,
}

impl Product {
    /// As the scripts know it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Redis => "redis",
            Self::Valkey => "valkey",
            Self::Mysql => "mysql",
            Self::Mariadb => "mariadb",
            Self::Postgres => "postgres",
            Self::Pgbouncer => "pgbouncer",
            Self::Etcd => "etcd",
            Self::Zookeeper => "zookeeper",
            Self::Curator => "curator",
        }
    }

    /// What `scripts/images` pulls.
    pub(crate) fn official_image(self) -> Option<&'static str> {
        match self {
            Self::Redis => Some("redis:8"),
            Self::Valkey => Some("valkey/valkey:8"),
            Self::Mysql => Some("mysql:8.4"),
            Self::Mariadb => Some("mariadb:11.8"),
            Self::Postgres => Some("postgres:17"),
            Self::Zookeeper => Some("zookeeper:3.9"),
            Self::Pgbouncer | Self::Etcd | Self::Curator => None,
        }
    }

    pub(crate) fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::Pgbouncer)
    }
}
