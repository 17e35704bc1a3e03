//! Opens the driver's client on one address of a host, with the host's name for TLS and HTTP/2.

use std::net::SocketAddr;

use distlock_core::backend::TlsOptions;
use distlock_core::{Error, Result};
use etcd_client::{BalancedChannelBuilder, Certificate, Client, ConnectOptions, Identity};
use tokio::sync::mpsc;
use tonic::transport::channel::Change;
use tonic::transport::{Channel, Endpoint, Uri};

use crate::error::{from_driver, from_transport};

/// `endpoint` is the `host:port` that `address` belongs to.
pub(crate) async fn open(
    endpoint: &str,
    address: SocketAddr,
    tls: Option<&TlsOptions>,
    options: ConnectOptions,
) -> Result<Client> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let origin = uri(scheme, endpoint)?;
    let mut target = Endpoint::from(uri(scheme, &address.to_string())?).origin(origin.clone());
    if let Some(tls) = tls {
        let host = origin.host().unwrap_or_default();
        // Unavailable, because the files may be in the middle of being replaced.
        target = (target.tls_config(tls_config(tls, host)?))
            .map_err(|cause| Error::unavailable(BAD_TLS_FILES).with_source(cause))?;
    }
    let channel = target.connect().await;
    let channel = channel.map_err(|error| from_transport(error, tls.is_some()))?;
    // The driver announces its endpoint here, and fails if the receiver is gone.
    let (changes, _receiver) = mpsc::channel(1);
    let opened = OpenChannel { channel, changes };
    let client = Client::connect_with_balanced_channel([endpoint], Some(options), opened);
    client.await.map_err(from_driver)
}

const BAD_TLS_FILES: &str = "TLS cannot be set up; check that tls_key belongs to tls_cert, and give \
                             tls_ca if the system has no authorities";

/// Fails as invalid if the client's certificate and key cannot be used.
pub(crate) fn check_identity(tls: &TlsOptions) -> Result<()> {
    if tls.read()?.cert_and_key.is_some() {
        (Endpoint::from_static("https://localhost").tls_config(tls_config(tls, "localhost")?))
            .map_err(|cause| Error::invalid(BAD_TLS_FILES).with_source(cause))?;
    }
    Ok(())
}

fn uri(scheme: &str, authority: &str) -> Result<Uri> {
    let parsed = format!("{scheme}://{authority}").parse::<Uri>();
    parsed.map_err(|cause| Error::invalid("the host's name is malformed").with_source(cause))
}

fn tls_config(tls: &TlsOptions, host: &str) -> Result<etcd_client::TlsOptions> {
    let certificates = tls.read()?;
    // A certificate has an IPv6 address without its brackets.
    let name = tls.server_name().unwrap_or(host).trim_matches(['[', ']']);
    let config = etcd_client::TlsOptions::new().domain_name(name);
    let config = match certificates.ca {
        Some(ca) => config.ca_certificate(Certificate::from_pem(ca)),
        None => config.with_native_roots(),
    };
    Ok(match certificates.cert_and_key {
        Some((cert, key)) => config.identity(Identity::from_pem(cert, key)),
        None => config,
    })
}

/// Gives the driver our channel in place of one that it would open by name.
struct OpenChannel {
    channel: Channel,
    changes: EndpointChanges,
}

type EndpointChanges = mpsc::Sender<Change<Uri, Endpoint>>;

impl BalancedChannelBuilder for OpenChannel {
    type Error = etcd_client::Error;

    fn balanced_channel(
        self,
        _: usize,
    ) -> Result<(etcd_client::Channel, EndpointChanges), Self::Error> {
        Ok((etcd_client::Channel::Tonic(self.channel), self.changes))
    }
}
