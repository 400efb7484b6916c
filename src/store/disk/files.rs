//! The files of one `dir`, behind a seam at which tests inject faults.

use std::fs::{self, DirBuilder, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::io::{ReadWriteFlags, preadv2};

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

/// A real directory, locked for as long as this lives.
pub struct Folder {
    path: PathBuf,
    /// If it could not be opened, every use fails with the reason.
    lock: io::Result<fs::File>,
}

impl Folder {
    /// Makes it if need be, and changes nothing in it. `None` if someone else holds it.
    pub fn lock(path: &Path) -> Option<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let lock = match made.and_then(|()| fs::File::open(path)).map(|it| (it.try_lock(), it)) {
            Ok((Ok(()), folder)) => Ok(folder),
            Ok((Err(TryLockError::WouldBlock), _)) => return None,
            Ok((Err(TryLockError::Error(error)), _)) | Err(error) => Err(error),
        };
        Some(Self { path: path.into(), lock })
    }

    fn locked(&self) -> io::Result<&fs::File> {
        self.lock.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }

    fn file(&self, name: &str, is_new: bool) -> io::Result<Box<dyn File>> {
        self.locked()?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(is_new).mode(0o600);
        Ok(Box::new(options.custom_flags(libc::O_NOFOLLOW).open(self.path.join(name))?))
    }
}

impl Files for Folder {
    fn names(&self) -> io::Result<Vec<String>> {
        self.locked()?;
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(&self.path)?.map(|entry| entry.map(name)).collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.file(name, false)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.file(name, true)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.locked()?;
        match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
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
        match wait {
            true => FileExt::read_at(self, bytes, offset),
            false => {
                Ok(preadv2(self, &mut [IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT)?)
            }
        }
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        FileExt::write_at(self, bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
