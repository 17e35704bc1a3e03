//! The set-ups, and what is known of each without starting it.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::Context;
use distlock_conformance::Hook;

use crate::product::Product;

/// A way to deploy a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Setup {
    /// One Redis server.
    Redis,
    /// One Valkey server.
    Valkey,
    /// A primary and two replicas (nodes 0 to 2), and three sentinels (nodes 3 to 5).
    RedisSentinel,
    /// Three primaries, with a replica each.
    RedisCluster,
    /// One Redis server that asks for a client certificate and a password.
    RedisTls,
    /// One MySQL server.
    Mysql,
    /// One MariaDB server.
    Mariadb,
    /// One MySQL server that asks for a client certificate and a password.
    MysqlTls,
    /// A MySQL primary, which the URL names, and its read-only replica (node 1).
    MysqlReplica,
    /// One PostgreSQL server.
    Postgres,
    /// One PostgreSQL server that asks for a client certificate, and a password by SCRAM.
    PostgresTls,
    /// One PostgreSQL server behind PgBouncer in transaction mode, which is not counted as a node.
    PostgresPooler,
    /// A PostgreSQL primary with a synchronous standby, which is promoted if the primary is killed.
    PostgresStandby,
    /// One etcd member.
    Etcd,
    /// Three etcd members.
    EtcdCluster,
    /// One etcd member that asks for a client certificate and a password. Tokens last 3 seconds.
    EtcdTls,
    /// One etcd member behind `etcd grpc-proxy`, which is not counted as a node.
    EtcdProxy,
    /// One ZooKeeper server.
    Zookeeper,
    /// Three ZooKeeper servers, used under a chroot.
    ZookeeperEnsemble,
    /// One ZooKeeper server, used under a chroot that only a digest login may touch.
    ZookeeperDigest,
}

use Setup::*;

impl Setup {
    /// Every set-up.
    pub const ALL: [Self; 20] = [
        Redis,
        Valkey,
        RedisSentinel,
        RedisCluster,
        RedisTls,
        Mysql,
        Mariadb,
        MysqlTls,
        MysqlReplica,
        Postgres,
        PostgresTls,
        PostgresPooler,
        PostgresStandby,
        Etcd,
        EtcdCluster,
        EtcdTls,
        EtcdProxy,
        Zookeeper,
        ZookeeperEnsemble,
        ZookeeperDigest,
    ];

    /// The name that it prints and parses as.
    pub fn name(self) -> &'static str {
        match self {
            Redis => "redis",
            Valkey => "valkey",
            RedisSentinel => "redis-sentinel",
            RedisCluster => "redis-cluster",
            RedisTls => "redis-tls",
            Mysql => "mysql",
            Mariadb => "mariadb",
            MysqlTls => "mysql-tls",
            MysqlReplica => "mysql-replica",
            Postgres => "postgres",
            PostgresTls => "postgres-tls",
            PostgresPooler => "postgres-pooler",
            PostgresStandby => "postgres-standby",
            Etcd => "etcd",
            EtcdCluster => "etcd-cluster",
            EtcdTls => "etcd-tls",
            EtcdProxy => "etcd-proxy",
            Zookeeper => "zookeeper",
            ZookeeperEnsemble => "zookeeper-ensemble",
            ZookeeperDigest => "zookeeper-digest",
        }
    }

    /// How many servers it has.
    pub fn node_count(self) -> usize {
        match self {
            RedisSentinel | RedisCluster => 6,
            EtcdCluster | ZookeeperEnsemble => 3,
            MysqlReplica | PostgresStandby => 2,
            _ => 1,
        }
    }

    /// The nodes that can be cut off from their peers, which then elect another leader.
    pub fn isolable_nodes(self) -> Range<usize> {
        match self {
            RedisSentinel | EtcdCluster | ZookeeperEnsemble => 0..3,
            RedisCluster => 0..6,
            _ => 0..0,
        }
    }

    pub(crate) fn product(self) -> Product {
        match self {
            Redis | RedisSentinel | RedisCluster | RedisTls => Product::Redis,
            Valkey => Product::Valkey,
            Mysql | MysqlTls | MysqlReplica => Product::Mysql,
            Mariadb => Product::Mariadb,
            Postgres | PostgresTls | PostgresStandby => Product::Postgres,
            PostgresPooler => Product::Pgbouncer,
            Etcd | EtcdCluster | EtcdTls | EtcdProxy => Product::Etcd,
            Zookeeper | ZookeeperEnsemble | ZookeeperDigest => Product::Zookeeper,
        }
    }

    pub(crate) fn offers(self, hook: Hook) -> bool {
        let is_redis = matches!(self.product(), Product::Redis | Product::Valkey);
        let is_sql = matches!(self.product(), Product::Mysql | Product::Mariadb)
            || self.product().is_postgres();
        match hook {
            Hook::Link | Hook::StoredItems | Hook::Erase | Hook::Restart | Hook::LoseData => true,
            Hook::WrongCredentials | Hook::LeastRights => {
                is_redis || is_sql || matches!(self, EtcdTls | ZookeeperDigest)
            }
            Hook::ExpiringCredentials => self == EtcdTls,
            Hook::Pool => matches!(self.product(), Product::Mysql | Product::Mariadb),
            Hook::DropCaches => self.product() != Product::Zookeeper,
            Hook::DeadEndpoint | Hook::KillLeader => self.node_count() > 1 && self != MysqlReplica,
            Hook::IsolateLeader => !self.isolable_nodes().is_empty(),
            _ => false,
        }
    }

    /// By default Redis neither syncs a write to disk nor waits for a replica.
    pub(crate) fn keeps_acknowledged_writes(self) -> bool {
        !matches!(self.product(), Product::Redis | Product::Valkey)
    }

    pub(crate) fn tokens_follow_the_clock(self) -> bool {
        !matches!(self.product(), Product::Etcd | Product::Zookeeper)
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Setup {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        let known = || Self::ALL.map(Self::name).join(", ");
        let setup = Self::ALL.into_iter().find(|setup| setup.name() == name);
        setup.with_context(|| format!("unknown set-up {name:?}: use one of {}", known()))
    }
}
