<?php
// Exercises PHP's memcache extension. Arguments: PORT

declare(strict_types=1);

require __DIR__ . '/same.php';

$cache = new Memcache();
same(true, $cache->connect('127.0.0.1', (int) $argv[1], 30));

foreach (['text', 42, 1.5, ['a' => [1, null]], "\r\nEND\r\n", random_bytes(300000)] as $value) {
    same(true, $cache->set('value', $value));
    same($value, $cache->get('value'));
}
same(true, $cache->set('value', str_repeat('z', 90000), MEMCACHE_COMPRESSED));
same(str_repeat('z', 90000), $cache->get('value'));
same(false, $cache->get('absent'));

same([false, true, false], [$cache->replace('word', 'x'), $cache->add('word', 'a'), $cache->add('word', 'x')]);
same([true, true, true], [$cache->replace('word', 'b'), $cache->append('word', 'c'), $cache->prepend('word', 'a')]);
[$flags, $token] = [0, 0];
same('abc', $cache->get('word', $flags, $token));
same([true, false], [$cache->cas('word', 'first', 0, 0, $token), $cache->cas('word', 'second', 0, 0, $token)]);
same('first', $cache->get('word'));
same([true, false], [$cache->delete('word'), $cache->delete('word')]);

same(true, $cache->set('count', 10));
same([15, 12], [$cache->increment('count', 5), $cache->decrement('count', 3)]);

$keys = array_map(fn ($number) => "many:$number", range(1, 200));
$items = array_combine($keys, array_map('strrev', $keys));
same(true, $cache->set($items));
same($items, $cache->get(['absent', ...$keys]));

same('1.6.45', $cache->getVersion());
same(true, $cache->flush());
same([], $cache->get($keys));
echo "done\n";
