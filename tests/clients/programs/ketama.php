<?php
// Writes keys, or counts the hits among them, in libketama mode.
// Arguments: write|read PREFIX COUNT PORT:WEIGHT...

declare(strict_types=1);

require __DIR__ . '/same.php';

[, $action, $prefix, $count] = $argv;
$cache = new Memcached();
$cache->setOptions([Memcached::OPT_LIBKETAMA_COMPATIBLE => true, Memcached::OPT_POLL_TIMEOUT => 30000]);
foreach (array_slice($argv, 4) as $server) {
    $cache->addServer('127.0.0.1', ...array_map('intval', explode(':', $server)));
}

$keys = array_map(fn ($number) => "$prefix:$number", range(1, (int) $count));
$items = array_combine($keys, array_map('strrev', $keys));
if ($action === 'write') {
    same(true, $cache->setMulti($items));
} else {
    echo count(array_intersect_assoc($items, $cache->getMulti($keys))), "\n";
}
