<?php
// The one assertion of the PHP programs. A warning fails them too.

declare(strict_types=1);

set_error_handler(function (int $level, string $message, string $file, int $line): bool {
    if (error_reporting() & $level) {
        throw new ErrorException($message, 0, $level, $file, $line);
    }
    return true;
});

function same(mixed $expected, mixed $actual): void
{
    if ($expected !== $actual) {
        [$expected, $actual] = [var_export($expected, true), var_export($actual, true)];
        throw new Exception(sprintf('expected %.200s, got %.200s', $expected, $actual));
    }
}
