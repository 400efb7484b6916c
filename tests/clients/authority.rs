//! A certificate authority that lasts for one test, run by `openssl`.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use crate::program::finish;

const SETTINGS: &str = "\
[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
certificate = ca.pem
private_key = ca.key
rand_serial = yes
default_md = sha256
copy_extensions = copy
policy = policy
[policy]
commonName = supplied
";
const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

pub const LOOPBACK: &str = "IP:127.0.0.1";

pub struct Authority(TempDir);

/// The paths of a certificate and its key.
pub struct Identity {
    pub cert: String,
    pub key: String,
}

impl Identity {
    /// The inside of a `tls` table.
    pub fn toml(&self) -> String {
        format!("cert = {:?}, key = {:?}", self.cert, self.key)
    }
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let authority = Self(tempfile::tempdir().unwrap());
        std::fs::write(authority.path("settings"), SETTINGS).unwrap();
        std::fs::write(authority.path("index"), "").unwrap();
        let usage = "-addext keyUsage=critical,keyCertSign";
        authority.openssl(&format!(
            "req -x509 {NEW_KEY} {usage} -subj /CN={name} -keyout ca.key -out ca.pem"
        ));
        authority
    }

    pub fn ca(&self) -> String {
        self.path("ca.pem")
    }

    /// `subject` is like `IP:127.0.0.1` or `DNS:cache.test`.
    pub fn issue(&self, name: &str, subject: &str) -> Identity {
        self.issue_until(name, subject, "20990101000000Z")
    }

    pub fn issue_expired(&self, name: &str) -> Identity {
        self.issue_until(name, LOOPBACK, "20210101000000Z")
    }

    fn issue_until(&self, name: &str, subject: &str, end: &str) -> Identity {
        let subject = format!("-subj /CN={name} -addext subjectAltName={subject}");
        self.openssl(&format!("req -new {NEW_KEY} {subject} -keyout {name}.key -out request"));
        let dates = format!("-startdate 20200101000000Z -enddate {end}");
        self.openssl(&format!(
            "ca -batch -notext -config settings {dates} -in request -out {name}.pem"
        ));
        let key = self.path(&format!("{name}.key"));
        // memcached may read it after dropping its privileges.
        std::fs::set_permissions(&key, PermissionsExt::from_mode(0o644)).unwrap();
        Identity { cert: self.path(&format!("{name}.pem")), key }
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn openssl(&self, arguments: &str) {
        finish(Command::new("openssl").args(arguments.split(' ')).current_dir(&self.0)).printed();
    }
}

pub fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap()
}
