//! The files of one `dir`, behind a seam at which tests inject faults.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, openat, unlinkat};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

pub trait Files: Send + Sync {
    fn names(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Fails if the name is taken.
    fn create(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Succeeds if there is no such file.
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

pub trait File: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    /// Unless it may `wait`, it reads only what the page cache has.
    fn read_at(&self, bytes: &mut [u8], offset: u64, wait: bool) -> io::Result<usize>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize>;
    fn sync(&self) -> io::Result<()>;

    /// Up to `len` bytes; fewer at the end of the file.
    fn read(&self, offset: u64, len: usize, wait: bool) -> io::Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            match self.read_at(&mut bytes[filled..], offset + filled as u64, wait)? {
                0 => break,
                count => filled += count,
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    fn write(&self, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.write_at(bytes, offset)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => (bytes, offset) = (&bytes[count..], offset + count as u64),
            }
        }
        Ok(())
    }
}

/// A real directory, locked for as long as this lives. Files are reached through the locked
/// descriptor, since the path may come to name another directory, or none.
pub struct Folder {
    path: PathBuf,
    lock: OnceLock<fs::File>,
}

impl Folder {
    /// Makes it if need be, and changes nothing in it. `None` if someone else holds it.
    pub fn lock(path: &Path) -> Option<Self> {
        let folder = Self { path: path.into(), lock: OnceLock::new() };
        let is_taken = folder.locked().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        (!is_taken).then_some(folder)
    }

    /// One that could not be opened is tried again at each use, since it may hold old files.
    fn locked(&self) -> io::Result<&fs::File> {
        if let Some(folder) = self.lock.get() {
            return Ok(folder);
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let folder = fs::File::open(&self.path)?;
        folder.try_lock()?;
        Ok(self.lock.get_or_init(|| folder))
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<Box<dyn File>> {
        let flags = flags | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Box::new(fs::File::from(openat(self.locked()?, name, flags, Mode::RUSR | Mode::WUSR)?)))
    }
}

impl Files for Folder {
    fn names(&self) -> io::Result<Vec<String>> {
        let entries = Dir::read_from(self.locked()?)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.file(name, OFlags::empty())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.file(name, OFlags::CREATE | OFlags::EXCL)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match unlinkat(self.locked()?, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            result => Ok(result?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.locked()?.sync_all()
    }
}

impl File for fs::File {
    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, bytes: &mut [u8], offset: u64, wait: bool) -> io::Result<usize> {
        if wait {
            return FileExt::read_at(self, bytes, offset);
        }
        match preadv2(self, &mut [IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT)? {
            // Linux 5.9 and 5.10 may say so before the end of the file.
            0 => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        FileExt::write_at(self, bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
