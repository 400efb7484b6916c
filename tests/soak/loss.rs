//! The soak's traffic over a network that loses one packet in ten.

use fastrand::Rng;

use crate::rig::Rig;
use crate::support::network::isolated;
use crate::traffic::Protocol::{Binary, Classic, Meta};
use crate::traffic::Traffic;

fn survives_loss_at(ports: impl Fn(&Rig) -> Vec<u16>) {
    isolated(|network| {
        let mut rng = Rng::with_seed(1);
        let rig = Rig::start(rng.fork());
        let client = |(owner, protocol)| Traffic::new(protocol, rig.proxy.port, owner, rng.fork());
        let mut clients =
            Vec::from_iter([Classic, Meta, Binary].into_iter().enumerate().map(client));
        clients.iter_mut().for_each(Traffic::fill);
        let run = |client: &mut Traffic| (0..40).for_each(|_| client.random_batch());
        ports(&rig).into_iter().for_each(|port| network.lose(port, 10));
        std::thread::scope(|scope| clients.iter_mut().for_each(|it| _ = scope.spawn(|| run(it))));
        network.heal();
        rig.await_recovery();
        for mut client in clients {
            run(&mut client);
            assert!(client.has_done_everything(), "{}", client.summary());
        }
    });
}

#[test]
fn packet_loss_towards_servers_gives_no_wrong_reply() {
    survives_loss_at(|rig| rig.servers.iter().map(|server| server.port).collect());
}

#[test]
fn packet_loss_towards_clients_gives_no_wrong_reply() {
    survives_loss_at(|rig| vec![rig.proxy.port]);
}
