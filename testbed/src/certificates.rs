//! A private certificate authority for one deployment.

use anyhow::Result;
use distlock_conformance::containers::Site;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};

use crate::words;

/// Paths of PEM files.
pub(crate) struct Certificates {
    pub(crate) authority: String,
    pub(crate) server: Identity,
    pub(crate) client: Identity,
    /// Named `root`, which etcd takes as a login.
    pub(crate) admin: Identity,
}

pub(crate) struct Identity {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Certificates {
    pub(crate) fn issue(site: &Site) -> Result<Self> {
        let mut params = named("distlock testbed authority")?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let identity = |name: &str| -> Result<Identity> {
            let mut params = named(name)?;
            params.extended_key_usages = vec![
                ExtendedKeyUsagePurpose::ServerAuth,
                ExtendedKeyUsagePurpose::ClientAuth,
            ];
            let key = KeyPair::generate()?;
            let certificate = params.signed_by(&key, &authority)?;
            Ok(Identity {
                certificate: site.write(&format!("{name}.pem"), &certificate.pem())?,
                key: site.write(&format!("{name}.key"), &key.serialize_pem())?,
            })
        };
        Ok(Self {
            authority: site.write("authority.pem", &authority.pem())?,
            server: identity("server")?,
            client: identity("client")?,
            admin: identity("root")?,
        })
    }

    /// The client's files as URL options, under the names that a backend gives them.
    pub(crate) fn url_options(&self, [authority, certificate, key]: [&str; 3]) -> Vec<String> {
        words![
            format!("{authority}={}", self.authority),
            format!("{certificate}={}", self.client.certificate),
            format!("{key}={}", self.client.key),
        ]
    }
}

fn named(name: &str) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(words!["127.0.0.1", "localhost"])?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}
