//! Files in memory, which can misbehave and can remember how they stood after every change.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::store::disk::files::{File, Files};
use crate::store::{Dir, Entry, Moment, Settings, Store};

pub type Image = BTreeMap<String, Arc<Vec<u8>>>;

#[derive(Default)]
pub struct Contents {
    pub files: Image,
    /// If present, gets what a kill would leave after each change.
    pub kills: Option<Vec<Image>>,
    /// The most bytes that one write takes.
    pub short: Option<usize>,
    /// Writes that succeed before the disk is full.
    pub writes_left: Option<usize>,
    /// The page cache has nothing.
    pub is_cold: bool,
}

#[derive(Clone, Default)]
pub struct Fake {
    pub contents: Arc<Mutex<Contents>>,
    /// Whoever holds this stalls every write, and every read that waits.
    pub device: Arc<Mutex<()>>,
}

impl Fake {
    pub fn with(files: Image) -> Self {
        Self {
            contents: Arc::new(Contents { files, ..Contents::default() }.into()),
            ..Self::default()
        }
    }

    pub fn image(&self) -> Image {
        self.contents.lock().files.clone()
    }

    /// A store that has opened these files on boot 1.
    pub fn store(&self, settings: Settings, now: Moment) -> Store {
        let store = Store::with_seed(settings, now.unix_millis).unwrap();
        store.open(Box::new(self.clone()), 1, now);
        store
    }

    fn change(&self, change: impl FnOnce(&mut Image)) {
        let Contents { files, kills, .. } = &mut *self.contents.lock();
        change(files);
        kills.iter_mut().for_each(|kills| kills.push(files.clone()));
    }
}

impl Files for Fake {
    fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.image().into_keys().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.contents.lock().files.get(name).ok_or(ErrorKind::NotFound)?;
        Ok(Box::new((self.clone(), name.to_owned())))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.change(|files| assert!(files.insert(name.into(), Arc::default()).is_none()));
        self.open(name)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change(|files| _ = files.remove(name));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl File for (Fake, String) {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.contents.lock().files[&self.1].len() as u64)
    }

    fn read_at(&self, bytes: &mut [u8], offset: u64, wait: bool) -> io::Result<usize> {
        let _device = wait.then(|| self.0.device.lock());
        let contents = self.0.contents.lock();
        if contents.is_cold && !wait {
            return Err(ErrorKind::WouldBlock.into());
        }
        let file = contents.files.get(&self.1).and_then(|file| file.get(offset as usize..));
        io::Read::read(&mut file.unwrap_or_default(), bytes)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let (_device, mut contents) = (self.0.device.lock(), self.0.contents.lock());
        if let Some(left) = &mut contents.writes_left {
            *left = left.checked_sub(1).ok_or(ErrorKind::StorageFull)?;
        }
        let (start, len) = (offset as usize, bytes.len().min(contents.short.unwrap_or(usize::MAX)));
        drop(contents);
        self.0.change(|files| {
            let Some(file) = files.get_mut(&self.1).map(Arc::make_mut) else { return };
            file.resize(file.len().max(start + len), 0);
            file[start..start + len].copy_from_slice(&bytes[..len]);
        });
        Ok(len)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

pub fn settings(memory: usize, disk: Option<usize>) -> Settings {
    let max_downtime = Duration::from_secs(600);
    let dir = Some(Dir { path: "fake".into(), disk, write_rate: None, max_downtime });
    Settings { memory, max_item: 64 << 10, dir, ..Settings::default() }
}

/// Second `now` of a process that started so many seconds after the first.
pub fn moment(started: u64, now: u32) -> Moment {
    let millis = u64::from(now) * 1000;
    Moment { millis, unix_millis: (1_700_000_000 + started) * 1000 + millis }
}

/// The key's entry, with its item brought into memory.
pub fn fetch<'a>(store: &'a Store, key: &'a [u8], now: u32) -> Entry<'a> {
    let mut entry = store.entry(key, now);
    if let Some((log, place)) = store.log().zip(entry.place()) {
        entry.restore(&log.fetch(place));
    }
    entry
}
