//! The files that a config was read from.
//!
//! Each is read once, so every worker runs the same script. Changes are found by content, since
//! a ConfigMap's symlink swap ends any watch on the file itself.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

const MAX_FILE: u64 = 16 << 20;

type Content = Result<Vec<u8>, String>;

#[derive(Clone, Default)]
pub struct Sources(Arc<Mutex<BTreeMap<PathBuf, Content>>>);

fn read(path: &Path) -> Content {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
    {
        Ok(len) if len as u64 > MAX_FILE => {
            Err(format!("{} is larger than 16 MiB", path.display()))
        }
        Ok(_) => Ok(bytes),
        Err(error) => Err(format!(
            "cannot read {}: {error}; check the path and its permissions",
            path.display()
        )),
    }
}

fn fingerprint<C: std::borrow::Borrow<Content>>(contents: impl Iterator<Item = C>) -> u64 {
    let mut hasher = Xxh3::new();
    contents.for_each(|content| std::hash::Hash::hash(content.borrow(), &mut hasher));
    hasher.digest()
}

impl Sources {
    /// Paths and contents of files that are on no disk.
    pub fn of<const N: usize>(files: [(&str, &str); N]) -> Self {
        Self(Arc::new(Mutex::new(files.map(|(path, text)| (path.into(), Ok(text.into()))).into())))
    }

    pub fn read(&self, path: &Path) -> Content {
        self.0.lock().entry(path.into()).or_insert_with(|| read(path)).clone()
    }

    /// Of the files as they were read.
    pub fn loaded(&self) -> u64 {
        fingerprint(self.0.lock().values())
    }

    /// Of the same files as they are now.
    pub fn on_disk(&self) -> u64 {
        let paths: Vec<_> = self.0.lock().keys().cloned().collect();
        fingerprint(paths.iter().map(|path| read(path)))
    }

    /// The contents of `routes` and of the modules that it required, in the order of their paths.
    pub fn scripts(&self, routes: Option<&Path>) -> Vec<Content> {
        let is_script =
            |path: &Path| Some(path) == routes || path.extension() == Some("lua".as_ref());
        let files = self.0.lock();
        files
            .iter()
            .filter(|(path, _)| is_script(path))
            .map(|(_, content)| content.clone())
            .collect()
    }
}
