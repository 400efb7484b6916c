//! The users who may log in, from a file in memcached's format: `user:password` on each line.
//!
//! Only digests are kept, and no error quotes the file.

use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

/// A user may be listed with several passwords, which lets one be rotated.
pub struct Users {
    digests: Vec<[u8; 32]>,
}

impl Users {
    pub fn parse(file: &[u8]) -> Result<Users, String> {
        let file = file.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(file);
        let mut digests = Vec::new();
        for (index, line) in file.split(|&byte| byte == b'\n').enumerate() {
            if line.trim_ascii().is_empty() {
                continue;
            }
            let (user, password) = split(line.strip_suffix(b"\r").unwrap_or(line))
                .map_err(|cause| format!("line {} {cause}", index + 1))?;
            digests.push(digest(user, password));
        }
        if digests.is_empty() {
            return Err("there are no users in it; write one `user:password` per line".into());
        }
        Ok(Users { digests })
    }

    /// Takes the same time whichever user matches, if any.
    pub fn check(&self, user: &[u8], password: &[u8]) -> bool {
        let offered = digest(user, password);
        self.digests.iter().fold(Choice::from(0), |any, known| any | known.ct_eq(&offered)).into()
    }
}

fn split(line: &[u8]) -> Result<(&[u8], &[u8]), &'static str> {
    // SASL PLAIN separates its fields with NUL, so no client could send such a password.
    if line.contains(&0) {
        return Err("has a NUL byte; save the file as UTF-8");
    }
    let mut fields = line.splitn(2, |&byte| byte == b':');
    match (fields.next(), fields.next()) {
        (Some([]), Some(_)) => Err("has no user name; write `user:password`"),
        (Some(_), Some([])) => Err("has no password; write `user:password`"),
        (Some(user), Some(password)) => Ok((user, password)),
        _ => Err("has no colon; write `user:password`"),
    }
}

/// Hashing the user apart fixes where the password starts.
fn digest(user: &[u8], password: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(Sha256::digest(user)).chain_update(password).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_pairs_pass() {
        let users = Users::parse(b"\xEF\xBB\xBFann:a:b c\r\n\r\n  \nbob:old\nbob:new").unwrap();
        for (user, password) in [("ann", "a:b c"), ("bob", "old"), ("bob", "new")] {
            assert!(users.check(user.as_bytes(), password.as_bytes()), "{user}");
        }
        for (user, password) in [("ann", "old"), ("ann:a", "b c"), ("bo", "bold"), ("", "")] {
            assert!(!users.check(user.as_bytes(), password.as_bytes()), "{user}");
        }
    }

    #[test]
    fn errors_give_the_line_but_not_its_text() {
        for (file, expected) in [
            ("a:b\n\nsecret\n", "line 3 has no colon"),
            (":secret", "line 1 has no user"),
            ("secret:\r\n", "line 1 has no password"),
            ("a\0:secret", "line 1 has a NUL"),
            ("\r\n", "no users"),
        ] {
            let error = Users::parse(file.as_bytes()).err().unwrap();
            assert!(error.contains(expected) && !error.contains("secret"), "{error}");
        }
    }
}
