<?php
// Keeps a session with either extension's handler, at its defaults. Arguments: memcached|memcache PORT

declare(strict_types=1);

require __DIR__ . '/same.php';

[, $handler, $port] = $argv;
ini_set('session.save_handler', $handler);
ini_set('session.save_path', $handler === 'memcached' ? "127.0.0.1:$port" : "tcp://127.0.0.1:$port?timeout=30");
$lock = $handler === 'memcached' ? 'memc.sess.key.lock.visitor' : 'visitor.lock';
$observer = new Memcache();
$observer->connect('127.0.0.1', (int) $port, 30);

function begin(): bool
{
    session_id('visitor');
    return session_start();
}

for ($visit = 0; $visit < 20; $visit++) {
    same(true, begin());
    same($visit, $_SESSION['visits'] ?? 0);
    same(1, (int) $observer->get($lock));
    $_SESSION['visits'] = $visit + 1;
    same(true, session_write_close());
    same(0, (int) $observer->get($lock));
}

// An unchanged session is touched, not written.
same([true, true], [begin(), session_write_close()]);

if ($handler === 'memcached') {
    same(['1', '1'], [ini_get('memcached.sess_binary_protocol'), ini_get('memcached.sess_locking')]);
    same(true, $observer->add($lock, '1'));
    same(false, @begin());
    same(true, $observer->delete($lock));
}

same([true, ['visits' => 20]], [begin(), $_SESSION]);
same(true, session_destroy());
same([true, []], [begin(), $_SESSION]);
session_write_close();
echo "done\n";
