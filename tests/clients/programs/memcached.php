<?php
// Exercises PHP's memcached extension. Arguments: text|binary PORT [USER PASSWORD]

declare(strict_types=1);

require __DIR__ . '/same.php';

$binary = $argv[1] === 'binary';
$cache = new Memcached();
$cache->setOptions([
    Memcached::OPT_BINARY_PROTOCOL => $binary,
    Memcached::OPT_TCP_NODELAY => true,
    Memcached::OPT_CONNECT_TIMEOUT => 30000,
    Memcached::OPT_POLL_TIMEOUT => 30000,
]);
if (isset($argv[3])) {
    $cache->setSaslAuthData($argv[3], $argv[4]);
}
$cache->addServer('127.0.0.1', (int) $argv[2]);

function refused(int $code, mixed $result): void
{
    global $cache;
    same([false, $code], [$result, $cache->getResultCode()]);
}

// Types travel in the flags.
foreach (['text', '', 42, 1.5, true, ['a' => [1, null]], "\r\nEND\r\n", random_bytes(300000), str_repeat('z', 9000)] as $value) {
    same(true, $cache->set('value', $value));
    same($value, $cache->get('value'));
}
refused(Memcached::RES_NOTFOUND, $cache->get('absent'));
refused(Memcached::RES_E2BIG, $cache->set('value', random_bytes(2 << 20)));
refused(Memcached::RES_NOTFOUND, $cache->get('value'));

$cache->setOption(Memcached::OPT_COMPRESSION, false);
refused($binary ? Memcached::RES_NOTFOUND : Memcached::RES_NOTSTORED, $cache->replace('word', 'x'));
refused(Memcached::RES_NOTSTORED, $cache->append('word', 'x'));
same(true, $cache->add('word', 'a'));
refused($binary ? Memcached::RES_DATA_EXISTS : Memcached::RES_NOTSTORED, $cache->add('word', 'x'));
same([true, true, true], [$cache->replace('word', 'b'), $cache->append('word', 'c'), $cache->prepend('word', 'a')]);
same('abc', $cache->get('word'));

$token = $cache->get('word', null, Memcached::GET_EXTENDED)['cas'];
same(true, $cache->cas($token, 'word', 'first'));
refused(Memcached::RES_DATA_EXISTS, $cache->cas($token, 'word', 'second'));
refused(Memcached::RES_NOTFOUND, $cache->cas($token, 'absent', 'x'));
same('first', $cache->get('word'));

refused(Memcached::RES_NOTFOUND, $cache->increment('count'));
same(true, $cache->set('count', 10));
same([15, 12, 0], [$cache->increment('count', 5), $cache->decrement('count', 3), $cache->decrement('count', 99)]);
if ($binary) {
    same([7, 9], [$cache->increment('fresh', 2, 7, 100), $cache->increment('fresh', 2, 7, 100)]);
    same(true, $cache->set('key with spaces', 'x'));
    same(['key with spaces' => 'x'], $cache->getMulti(['key with spaces', 'not this one']));
}

same(true, $cache->touch('word', 100));
refused(Memcached::RES_NOTFOUND, $cache->touch('absent', 100));
same(true, $cache->set('past', 'x', time() - 100));
refused(Memcached::RES_NOTFOUND, $cache->get('past'));
same(true, $cache->delete('word'));
refused(Memcached::RES_NOTFOUND, $cache->delete('word'));

$keys = array_map(fn ($number) => "many:$number", range(1, 500));
$items = array_combine($keys, array_map('strrev', $keys));
same(true, $cache->setMulti($items, 100));
same($items, $cache->getMulti(['absent', ...$keys]));
same(true, $cache->getDelayed($keys, true));
same($items, array_column($cache->fetchAll(), 'value', 'key'));
same(['many:1' => true, 'absent' => Memcached::RES_NOTFOUND], $cache->deleteMulti(['many:1', 'absent']));

same('1.6.45', current($cache->getVersion()));
same(true, current($cache->getStats())['cmd_set'] >= 500);
same(true, $cache->flush());
same([], $cache->getMulti($keys));
echo "done\n";
