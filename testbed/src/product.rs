//! The programs that we run, and the images that hold them.

/// What `scripts/images` builds. It holds every product.
pub(crate) const BUILT_IMAGE: &str = "distlock-testbed:1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Product {
    Redis,
    Valkey,
    Mysql,
    Mariadb,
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
            Self::Zookeeper => Some("zookeeper:3.9"),
            Self::Etcd | Self::Curator => None,
        }
    }
}
