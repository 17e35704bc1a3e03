//! MySQL and MariaDB: one server, with or without TLS, or a primary and its replica.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use distlock_conformance::containers::{Node, Site, output_of, wait_for};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::process::Command;

use super::{Store, new_user};
use crate::address::{Address, PASSWORD, USER};
use crate::certificates::Certificates;
use crate::host::cache_dir;
use crate::{Setup, words};

const DATABASE: &str = "distlock";
/// What an administrator runs for an account that may not create tables.
const SCHEMA: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../backend-mysql/src/schema.sql"
);

pub(super) struct Mysql {
    site: Arc<Site>,
    /// The first takes the writes.
    nodes: Vec<Node>,
    flavour: &'static Flavour,
    ports: Vec<SocketAddr>,
    tls: Option<Certificates>,
}

#[derive(Hash)]
struct Flavour {
    scheme: &'static str,
    server: &'static str,
    client: &'static str,
    client_no_tls: &'static str,
    /// Fills an empty data directory.
    install: &'static [&'static str],
    flags: &'static [&'static str],
    /// Both make up a certificate otherwise, and clients would use it.
    no_tls: &'static str,
}

const MYSQL: Flavour = Flavour {
    scheme: "mysql",
    server: "mysqld",
    client: "mysql",
    client_no_tls: "--ssl-mode=DISABLED",
    install: &["mysqld", "--no-defaults", "--initialize-insecure"],
    flags: &["--mysqlx=OFF"],
    no_tls: "--tls-version=",
};

const MARIADB: Flavour = Flavour {
    scheme: "mariadb",
    server: "mariadbd",
    client: "mariadb",
    client_no_tls: "--skip-ssl",
    install: &[
        "mariadb-install-db",
        "--no-defaults",
        "--auth-root-authentication-method=normal",
        "--skip-name-resolve",
        "--skip-test-db",
    ],
    flags: &[],
    no_tls: "--skip-ssl",
};

pub(super) fn plan(setup: Setup, site: &Arc<Site>, args: &[String]) -> Result<Mysql> {
    let flavour = if setup == Setup::Mariadb {
        &MARIADB
    } else {
        &MYSQL
    };
    let tls = (setup == Setup::MysqlTls)
        .then(|| Certificates::issue(site))
        .transpose()?;
    let ports = site.ports(setup.node_count())?;
    let account = create_user(USER, "ALL", tls.is_some());
    let init = format!("CREATE DATABASE IF NOT EXISTS {DATABASE};\n{account}");
    let init = site.write("init.sql", &init)?;
    let node = |(index, port): (usize, &SocketAddr)| {
        let dir = site.path(&format!("data{index}"));
        let mut command = words![
            flavour.server,
            "--no-defaults",
            format!("--datadir={dir}"),
            format!("--tmpdir={dir}"),
            socket_option(site, index),
            format!("--pid-file={dir}/pid"),
            format!("--init-file={init}"),
            format!("--bind-address={}", port.ip()),
            format!("--port={}", port.port()),
            "--secure-file-priv=",
            "--skip-name-resolve",
            "--performance-schema=OFF",
        ];
        command.extend(flavour.flags.iter().map(|&flag| flag.to_owned()));
        command.extend(as_root());
        command.extend(match &tls {
            None => words![flavour.no_tls],
            Some(tls) => words![
                format!("--ssl-ca={}", tls.authority),
                format!("--ssl-cert={}", tls.server.certificate),
                format!("--ssl-key={}", tls.server.key),
                "--require-secure-transport=ON",
            ],
        });
        if setup == Setup::MysqlReplica {
            command.extend(words![
                format!("--server-id={}", index + 1),
                format!("--read-only={}", index.min(1)),
                "--gtid-mode=ON",
                "--enforce-gtid-consistency=ON",
                // The default is named after the host, which a new container may change.
                "--relay-log=relay",
            ]);
        }
        command.extend_from_slice(args);
        Node::new(site, dir, command)
    };
    Ok(Mysql {
        site: site.clone(),
        nodes: ports.iter().enumerate().map(node).collect(),
        flavour,
        ports,
        tls,
    })
}

fn socket_option(site: &Site, node: usize) -> String {
    format!("--socket={}", site.path(&format!("socket{node}")))
}

/// The servers refuse to run as root unless told to.
fn as_root() -> Option<String> {
    nix::unistd::getuid()
        .is_root()
        .then(|| "--user=root".to_owned())
}

fn create_user(user: &str, rights: &str, needs_certificate: bool) -> String {
    let require = if needs_certificate { "X509" } else { "NONE" };
    format!(
        "CREATE USER IF NOT EXISTS {user} IDENTIFIED BY '{PASSWORD}' REQUIRE {require};\n\
         GRANT {rights} ON {DATABASE}.* TO {user};\n"
    )
}

fn literal(text: &str) -> String {
    format!("X'{}'", hex::encode(text))
}

impl Mysql {
    async fn sql(&self, statements: &str) -> Result<String> {
        self.administer(&["-e", statements]).await
    }

    fn client_of(&self, node: usize) -> Vec<String> {
        words![
            self.flavour.client,
            "--no-defaults",
            self.flavour.client_no_tls,
            socket_option(&self.site, node),
            format!("--database={DATABASE}"),
            "--user=root",
            "--batch",
            "--unbuffered",
            "--skip-column-names",
        ]
    }

    /// A fresh data directory. Making one takes seconds, so it is kept for each server version.
    async fn template(&self) -> Result<PathBuf> {
        let version = words![self.flavour.server, "--no-defaults", "--version"];
        let mut key = DefaultHasher::new();
        (
            self.flavour,
            output_of(&mut self.site.tool(&version)?).await?,
        )
            .hash(&mut key);
        let template =
            cache_dir()?.join(format!("{}-data-{:x}", self.flavour.scheme, key.finish()));
        if template.exists() {
            return Ok(template);
        }
        let fresh = self.site.path("template");
        let mut install: Vec<_> = self
            .flavour
            .install
            .iter()
            .map(|&it| it.to_owned())
            .collect();
        install.extend(as_root().into_iter().chain([format!("--datadir={fresh}")]));
        output_of(&mut self.site.tool(&install)?).await?;
        std::fs::create_dir_all(cache_dir()?)?;
        let staging = tempfile::tempdir_in(cache_dir()?)?;
        output_of(Command::new("mv").arg(fresh).arg(staging.path())).await?;
        // Fails if another deployment got there first, which serves as well.
        let moved = std::fs::rename(staging.path().join("template"), &template);
        ensure!(
            template.exists(),
            "cannot create {}: {moved:?}",
            template.display()
        );
        Ok(template)
    }
}

#[async_trait]
impl Store for Mysql {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn address(&self) -> Address {
        let address = Address::new(self.flavour.scheme, vec![self.ports[0]])
            .with_user(USER)
            .with_path(&format!("/{DATABASE}"));
        match &self.tls {
            None => address,
            Some(tls) => address
                .with_options(words!["ssl-mode=VERIFY_IDENTITY"])
                .with_options(tls.url_options(["ssl-ca", "ssl-cert", "ssl-key"])),
        }
    }

    async fn cli(&self) -> Result<Vec<String>> {
        Ok(self.client_of(0))
    }

    async fn administer_node(&self, node: usize, args: &[&str]) -> Result<String> {
        let mut words = self.client_of(node);
        words.extend(args.iter().map(|&arg| arg.to_owned()));
        let node = self.nodes.get(node).context("no such node")?;
        node.run(&words).await
    }

    async fn prepare(&self) -> Result<()> {
        let contents = self.template().await?.join(".");
        for node in &self.nodes {
            output_of(Command::new("cp").arg("-R").arg(&contents).arg(node.dir())).await?;
            // It holds the server's UUID, which a replica must not share. MariaDB has none.
            _ = std::fs::remove_file(format!("{}/auto.cnf", node.dir()));
        }
        Ok(())
    }

    async fn initialise(&self) -> Result<()> {
        let [primary, _replica] = self.ports[..] else {
            return Ok(());
        };
        wait_for(&self.nodes, || self.check_ready()).await?;
        self.sql(&format!(
            "CREATE USER replica IDENTIFIED BY '{PASSWORD}'; \
             GRANT REPLICATION SLAVE ON *.* TO replica"
        ))
        .await?;
        let follow = format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{}', SOURCE_PORT = {}, \
             SOURCE_USER = 'replica', SOURCE_PASSWORD = '{PASSWORD}', GET_SOURCE_PUBLIC_KEY = 1, \
             SOURCE_AUTO_POSITION = 1, SOURCE_CONNECT_RETRY = 1; START REPLICA",
            primary.ip(),
            primary.port(),
        );
        self.administer_node(1, &["-e", &follow]).await.map(drop)
    }

    /// A server greets only after it has run its init file.
    async fn check_ready(&self) -> Result<()> {
        for port in &self.ports {
            let mut greeting = [0; 5];
            let mut stream = TcpStream::connect(port).await?;
            stream.read_exact(&mut greeting).await?;
            ensure!(
                greeting[4] == 10,
                "the server's greeting is not of protocol 10"
            );
        }
        Ok(())
    }

    async fn least_rights(&self, _namespace: &str) -> Result<Address> {
        self.sql(&std::fs::read_to_string(SCHEMA).context(SCHEMA)?)
            .await?;
        let user = new_user();
        self.sql(&create_user(
            &user,
            "SELECT, INSERT, UPDATE, DELETE",
            self.tls.is_some(),
        ))
        .await?;
        Ok(self.address().with_user(&user))
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        if self
            .sql("SHOW TABLES LIKE 'distlock_claims'")
            .await?
            .is_empty()
        {
            return Ok(0);
        }
        let count = format!(
            "SELECT COUNT(*) FROM distlock_claims WHERE namespace = {}",
            literal(namespace)
        );
        Ok(self.sql(&count).await?.trim().parse()?)
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        let (namespace, name) = (literal(namespace), literal(name));
        let delete =
            format!("DELETE FROM distlock_claims WHERE namespace = {namespace} AND name = {name}");
        self.sql(&delete).await.map(drop)
    }

    /// Closing the tables makes the server prepare every statement again.
    async fn drop_caches(&self) -> Result<()> {
        self.sql("FLUSH TABLES; FLUSH PRIVILEGES").await.map(drop)
    }
}
