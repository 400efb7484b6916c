//! A client of one machine's proxy, which pipelines commands and records what comes back.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::history::{Kind, Operation};
use super::pipe::{self, End, Path};
use super::wire::{self, Unread};
use super::workload::Workload;
use super::world::World;

/// Far more than all the timeouts and faults that one command can meet.
const PATIENCE: Duration = Duration::from_secs(60);
const RECONNECT: Duration = Duration::from_millis(20);

struct Connection {
    stream: End,
    input: Vec<u8>,
    number: u64,
    proxy: usize,
}

pub struct Client {
    world: Rc<World>,
    machine: usize,
    workload: Workload,
    connection: Option<Connection>,
    rng: Rng,
}

/// The connection has ended, and with it any breach of the promises.
type Ended = Option<String>;

impl Connection {
    async fn read(
        &mut self,
        mut parse: impl FnMut(&[u8]) -> Result<usize, Unread>,
    ) -> Result<(), Ended> {
        loop {
            match parse(&self.input) {
                Ok(len) => return Ok(_ = self.input.drain(..len)),
                Err(Unread::Incomplete) => {}
                Err(Unread::Wrong(what)) => {
                    let input = self.input.escape_ascii().to_string();
                    return Err(Some(format!("wrong reply: {what}, in {input:.300}")));
                }
            }
            self.input.reserve(4096);
            match timeout(PATIENCE, self.stream.read_buf(&mut self.input)).await {
                Ok(Ok(1..)) => {}
                Ok(_) => return Err(None),
                Err(_) => return Err(Some("hang: no reply came".into())),
            }
        }
    }
}

impl Client {
    pub fn new(world: &Rc<World>, machine: usize, mut rng: Rng) -> Self {
        let mut workload = Workload::new(rng.fork(), world.scenario.proxies[machine].clone());
        (workload.is_varied, workload.extras) = (true, world.scenario.extras.clone());
        Self { world: world.clone(), machine, workload, connection: None, rng }
    }

    /// Clients wake at about the same time and start with the same key, so that they race.
    pub async fn work(mut self, batches: u64, beat: u64) {
        self.workload.is_binary = self.rng.usize(..4) == 0 && self.workload.can_be_binary();
        for _ in 0..batches {
            let millis = self.world.log.unix_time().as_millis() as u64;
            let waits = self.rng.usize(..4) > 0;
            if waits {
                sleep(Duration::from_millis(beat - millis % beat + self.rng.u64(..3))).await;
            }
            let focus = Rng::with_seed(millis / beat + u64::from(waits)).usize(..);
            let batch = self.workload.batch(focus, millis / 1000);
            let hangs_up = self.world.scenario.has_faults && self.rng.usize(..50) == 0;
            let patience = hangs_up.then(|| Duration::from_millis(self.rng.u64(..5)));
            self.send(batch, patience).await;
        }
    }

    pub async fn sweep(&mut self, kind: Kind) {
        self.send(self.workload.sweep(kind), None).await;
    }

    pub async fn make_stale(&mut self) {
        let batch = self.workload.stale_batch();
        self.send(batch, None).await;
    }

    async fn connect(&mut self) -> Connection {
        loop {
            if let Some(proxy) = &*self.world.proxy(self.machine) {
                let paths = [(); 2].map(|()| Path::new(&mut self.rng, usize::MAX));
                let (stream, far) = pipe::pair(&paths[0], &paths[1]);
                proxy.accept(far, self.rng.usize(..2));
                let number = self.world.tick();
                return Connection { stream, input: Vec::new(), number, proxy: proxy.number };
            }
            sleep(RECONNECT).await;
        }
    }

    /// Hangs up once it has waited for as long as `patience`.
    async fn send(&mut self, mut batch: Vec<Vec<Operation>>, patience: Option<Duration>) {
        let world = self.world.clone();
        let machine = self.machine;
        let is_alive = |proxy| world.proxy(machine).as_ref().is_some_and(|it| it.number == proxy);
        let kept = self.connection.take().filter(|it| is_alive(it.proxy));
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.connect().await,
        };
        let editions = world.proxy(self.machine).as_ref().unwrap().editions.clone();
        for it in batch.iter_mut().flatten() {
            (it.id, it.connection, it.proxy) = (world.tick(), connection.number, connection.proxy);
            (it.is_calm, it.is_after_restart) = (world.is_calm.get(), it.proxy != self.machine);
            (it.answered, it.editions) = (u64::MAX, (editions.get().0, usize::MAX));
        }
        let (mut bytes, sent, is_binary) = (Vec::new(), world.tick(), self.workload.is_binary);
        for command in &mut batch {
            command.iter_mut().for_each(|it| it.sent = sent);
            world.log.note(|| format!("sends {}", command[0]));
            wire::render(&mut bytes, command);
        }
        wire::render_end(&mut bytes, is_binary);
        let exchange = async {
            connection.stream.write_all(&bytes).await.or(Err(None))?;
            for command in &mut batch {
                let read = connection.read(|input| wire::read(input, command)).await;
                read.map_err(|ended| ended.map(|breach| format!("{breach}\n  {}", command[0])))?;
                let answered = world.tick();
                for it in command {
                    (it.answered, it.editions.1) = (answered, editions.get().1);
                    world.log.note(|| format!("reads {it}"));
                    self.workload.learn(it);
                }
            }
            connection.read(|input| wire::read_end(input, is_binary)).await
        };
        match timeout(patience.unwrap_or(Duration::MAX), exchange).await {
            Ok(Ok(())) => self.connection = Some(connection),
            Ok(Err(Some(breach))) => world.breaches.borrow_mut().push(breach),
            Ok(Err(None)) if is_alive(connection.proxy) => {
                world
                    .breaches
                    .borrow_mut()
                    .push(format!("hang-up: by the proxy\n  {}", batch[0][0]));
            }
            _ => {}
        }
        world.history.borrow_mut().extend(batch.into_iter().flatten());
    }
}
