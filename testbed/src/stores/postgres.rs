//! PostgreSQL: one server, with TLS or a pooler or neither, or a primary and its standby.

use std::fs::Permissions;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use distlock_conformance::containers::{Node, Site, output_of, wait_for};
use parking_lot::Mutex;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::{Store, new_user};
use crate::address::{Address, PASSWORD, USER};
use crate::certificates::Certificates;
use crate::{Setup, words};

const DATABASE: &str = "distlock";
const ADMIN: &str = "postgres";
/// What an administrator runs for an account that may not create tables.
const SCHEMA: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../backend-postgres/src/schema.sql"
);
/// The lock under which clients run the schema, since two runs at once fail.
const AWAIT_OTHER_CREATORS: &str = "SELECT pg_advisory_xact_lock(x'646973746c6f636b'::bigint)";

pub(super) struct Postgres {
    site: Arc<Site>,
    /// The servers, and then the pooler if there is one.
    nodes: Vec<Node>,
    servers: Vec<SocketAddr>,
    pooler: Option<SocketAddr>,
    tls: Option<Certificates>,
    /// A fresh data directory, kept for each start from empty.
    template: OnceCell<String>,
    roles: Mutex<Roles>,
}

#[derive(Clone, Copy, Default)]
struct Roles {
    primary: usize,
    /// The other server has every acknowledged commit, so it may be promoted.
    synchronous: bool,
}

pub(super) fn plan(setup: Setup, site: &Arc<Site>, args: &[String]) -> Result<Postgres> {
    let tls = (setup == Setup::PostgresTls)
        .then(|| Certificates::issue(site))
        .transpose()?;
    let mut flags = access_flags(site, tls.as_ref())?;
    flags.extend_from_slice(args);
    let servers = site.ports(setup.node_count())?;
    let server_node = |(index, address): (usize, &SocketAddr)| {
        let dir = site.path(&format!("server{index}"));
        let mut command = words![
            "postgres",
            "-D",
            format!("{dir}/data"),
            format!("--listen_addresses={}", address.ip()),
            format!("--port={}", address.port()),
            format!("--unix_socket_directories={}", site.path("")),
            // A killed server would leave files in /dev/shm.
            "--dynamic_shared_memory_type=mmap",
            // A standby would wait for five seconds before it calls again.
            "--wal_retrieve_retry_interval=200ms",
        ];
        command.extend_from_slice(&flags);
        Node::new(site, dir, command)
    };
    let mut nodes: Vec<_> = servers.iter().enumerate().map(server_node).collect();
    let pooler = (setup == Setup::PostgresPooler)
        .then(|| site.port())
        .transpose()?;
    nodes.extend(pooler.map(|address| pooler_node(site, address, servers[0])));
    Ok(Postgres {
        site: site.clone(),
        nodes,
        servers,
        pooler,
        tls,
        template: OnceCell::new(),
        roles: Mutex::default(),
    })
}

/// The Unix socket trusts everyone. Only TLS comes with SCRAM, which is slow in a debug build.
fn access_flags(site: &Site, tls: Option<&Certificates>) -> Result<Vec<String>> {
    let tcp = match tls {
        None => "host all all samehost password",
        Some(_) => "hostssl all all samehost scram-sha-256 clientcert=verify-ca",
    };
    let rules = format!("local all all trust\nlocal replication all trust\n{tcp}\n");
    let mut flags = words![format!("--hba_file={}", site.write("hba.conf", &rules)?)];
    if let Some(tls) = tls {
        // PostgreSQL refuses a key that others can read.
        for key in [&tls.server.key, &tls.client.key] {
            std::fs::set_permissions(key, Permissions::from_mode(0o600))?;
        }
        flags.extend(words![
            "--ssl=on",
            format!("--ssl_ca_file={}", tls.authority),
            format!("--ssl_cert_file={}", tls.server.certificate),
            format!("--ssl_key_file={}", tls.server.key),
        ]);
    }
    Ok(flags)
}

/// It serves every database, and looks accounts up in the server.
fn pooler_node(site: &Arc<Site>, address: SocketAddr, server: SocketAddr) -> Node {
    let dir = site.path("pooler");
    let config = format!(
        "[databases]\n\
         * = host={socket_dir} port={server_port} auth_user={ADMIN}\n\
         [pgbouncer]\n\
         listen_addr = {ip}\n\
         listen_port = {port}\n\
         unix_socket_dir =\n\
         pool_mode = transaction\n\
         auth_type = plain\n\
         auth_file = {dir}/users.txt\n\
         ; It would refuse clients for 15 seconds after the server restarts.\n\
         server_login_retry = 0.2\n",
        socket_dir = site.path(""),
        server_port = server.port(),
        ip = address.ip(),
        port = address.port(),
    );
    let command = words!["pgbouncer", format!("{dir}/pgbouncer.ini")];
    Node::new(site, dir, command)
        .with_file("pgbouncer.ini", config)
        .with_file("users.txt", format!("\"{ADMIN}\" \"{PASSWORD}\"\n"))
}

fn literal(text: &str) -> String {
    format!("decode('{}', 'hex')", hex::encode(text))
}

fn psql(connection: &str) -> Vec<String> {
    words![
        "psql",
        "--no-psqlrc",
        "--quiet",
        "--no-align",
        "--tuples-only",
        "--set=ON_ERROR_STOP=1",
        format!("--dbname={connection}"),
    ]
}

impl Postgres {
    fn primary(&self) -> usize {
        self.roles.lock().primary
    }

    fn standby(&self) -> Option<usize> {
        (self.servers.len() > 1).then(|| 1 - self.primary())
    }

    fn data_dir(&self, node: usize) -> String {
        format!("{}/data", self.nodes[node].dir())
    }

    /// A connection string for the administrator, through the node's Unix socket.
    fn socket(&self, node: usize) -> String {
        let (dir, port) = (self.site.path(""), self.servers[node].port());
        format!("host={dir} port={port} user={ADMIN}")
    }

    fn address_at(&self, endpoints: Vec<SocketAddr>) -> Address {
        let mut address = Address::new("postgres", endpoints)
            .with_user(USER)
            .with_path(&format!("/{DATABASE}"));
        if self.standby().is_some() {
            address = address.with_options(words!["target_session_attrs=read-write"]);
        }
        match &self.tls {
            None => address,
            Some(tls) => address
                .with_options(words!["sslmode=verify-full"])
                .with_options(tls.url_options(["sslrootcert", "sslcert", "sslkey"])),
        }
    }

    async fn sql(&self, statements: &str) -> Result<String> {
        self.administer(&["-c", statements]).await
    }

    /// Runs each statement in its own transaction, in the database that always exists.
    async fn maintain(&self, node: usize, statements: &[&str]) -> Result<String> {
        let mut words = psql(&self.socket(node));
        words.extend(statements.iter().map(|it| format!("--command={it}")));
        self.nodes[node].run(&words).await
    }

    async fn create_template(&self) -> Result<String> {
        let dir = self.site.path("template");
        let initdb = words![
            "initdb",
            format!("--pgdata={dir}"),
            format!("--username={ADMIN}"),
            "--auth=trust",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        ];
        output_of(&mut self.site.tool(&initdb)?).await?;
        Ok(dir)
    }

    /// Replaces the node's data with a copy of the primary's, which it then follows.
    async fn copy_primary(&self, node: usize) -> Result<()> {
        let primary = self.primary();
        wait_for(&self.nodes, || self.maintain(primary, &["SELECT"])).await?;
        self.nodes[node].wipe().await?;
        let backup = words![
            "pg_basebackup",
            format!("--dbname={}", self.socket(primary)),
            format!("--pgdata={}", self.data_dir(node)),
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-manifest",
            "--no-sync",
        ];
        self.nodes[primary].run(&backup).await.map(drop)
    }

    /// Makes the primary's commits wait for the standby, and succeeds once they do.
    async fn require_standby(&self) -> Result<()> {
        let primary = self.primary();
        let state = "SELECT state, sync_state FROM pg_stat_replication";
        let found = self.maintain(primary, &[state]).await?;
        if found.trim() == "streaming|async" {
            let require = "ALTER SYSTEM SET synchronous_standby_names = '*'";
            self.maintain(primary, &[require, "SELECT pg_reload_conf()"])
                .await?;
        }
        ensure!(found.trim() == "streaming|sync", "the standby is {found:?}");
        // When this commits, the standby has every earlier commit.
        let write = format!("COMMENT ON DATABASE {DATABASE} IS 'replicated'");
        self.maintain(primary, &[&write]).await?;
        self.roles.lock().synchronous = true;
        Ok(())
    }
}

#[async_trait]
impl Store for Postgres {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn address(&self) -> Address {
        self.address_at(self.pooler.map_or(self.servers.clone(), |it| vec![it]))
    }

    fn direct_address(&self) -> Address {
        self.address_at(self.servers.clone())
    }

    async fn cli(&self) -> Result<Vec<String>> {
        let socket = self.socket(self.primary());
        Ok(psql(&format!("{socket} dbname={DATABASE}")))
    }

    async fn prepare(&self) -> Result<()> {
        *self.roles.lock() = Roles::default();
        let template = self.template.get_or_try_init(|| self.create_template());
        let paths = [template.await?, &self.data_dir(0)];
        output_of(Command::new("cp").arg("-a").args(paths)).await?;
        Ok(())
    }

    /// A former primary may have commits that its successor lacks, so it starts from a copy.
    async fn before_start(&self, node: usize) -> Result<()> {
        let signal = format!("{}/standby.signal", self.data_dir(node));
        if self.standby() == Some(node) && !tokio::fs::try_exists(signal).await? {
            self.nodes[self.primary()].start().await?;
            self.copy_primary(node).await?;
        }
        Ok(())
    }

    async fn initialise(&self) -> Result<()> {
        wait_for(&self.nodes, || self.maintain(0, &["SELECT"])).await?;
        // A debug build would block its runtime in each SCRAM login. The setting is new in 16.
        let cheap_logins = format!(
            "DO $$ BEGIN IF current_setting('scram_iterations', true) IS NOT NULL THEN \
             ALTER ROLE {ADMIN} SET scram_iterations = 16; END IF; END $$"
        );
        self.maintain(0, &[&cheap_logins]).await?;
        let user = format!("CREATE USER {USER} PASSWORD '{PASSWORD}'");
        let database = format!("CREATE DATABASE {DATABASE} OWNER {USER}");
        self.maintain(0, &[&user, &database]).await.map(drop)
    }

    async fn check_ready(&self) -> Result<()> {
        if self.standby().is_some() {
            return self.require_standby().await;
        }
        let mut probe = match self.pooler {
            Some(_) => psql(&self.address().to_string()),
            None => self.cli().await?,
        };
        probe.extend(words!["-c", "SELECT"]);
        self.nodes[0].run(&probe).await.map(drop)
    }

    async fn leader(&self, _namespace: &str, _name: &str) -> Result<usize> {
        Ok(self.primary())
    }

    async fn fail_over(&self) -> Result<()> {
        let Roles {
            primary,
            synchronous,
        } = *self.roles.lock();
        let Some(standby) = self.standby().filter(|_| synchronous) else {
            return Ok(());
        };
        if self.nodes[primary].is_running().await || !self.nodes[standby].is_up().await {
            return Ok(());
        }
        *self.roles.lock() = Roles {
            primary: standby,
            synchronous: false,
        };
        // It has no standby of its own to wait for, until the other server is back.
        let promote = [
            "ALTER SYSTEM RESET synchronous_standby_names",
            "SELECT pg_reload_conf()",
            "SELECT pg_promote()",
        ];
        self.maintain(standby, &promote).await.map(drop)
    }

    async fn least_rights(&self, _namespace: &str) -> Result<Address> {
        let schema = std::fs::read_to_string(SCHEMA).context(SCHEMA)?;
        // The tables must be the usual account's, as they are when its client creates them.
        let user = new_user();
        self.sql(&format!(
            "{AWAIT_OTHER_CREATORS}; SET ROLE {USER};\n{schema}\nRESET ROLE;\n\
             CREATE USER {user} PASSWORD '{PASSWORD}';\n\
             GRANT SELECT, INSERT, UPDATE, DELETE\n\
             ON distlock_claims, distlock_tokens, distlock_markers, distlock_layout TO {user}"
        ))
        .await?;
        Ok(self.address().with_user(&user))
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        let table = self.sql("SELECT to_regclass('distlock_claims')").await?;
        if table.trim().is_empty() {
            return Ok(0);
        }
        let namespace = literal(namespace);
        let count = format!("SELECT count(*) FROM distlock_claims WHERE namespace = {namespace}");
        Ok(self.sql(&count).await?.trim().parse()?)
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        let (namespace, name) = (literal(namespace), literal(name));
        let delete =
            format!("DELETE FROM distlock_claims WHERE namespace = {namespace} AND name = {name}");
        self.sql(&delete).await.map(drop)
    }

    /// New statistics make every session plan its statements again.
    async fn drop_caches(&self) -> Result<()> {
        self.sql("ANALYZE").await.map(drop)
    }

    async fn administer(&self, args: &[&str]) -> Result<String> {
        let mut words = self.cli().await?;
        words.extend(args.iter().map(|&arg| arg.to_owned()));
        self.nodes[self.primary()].run(&words).await
    }
}
