import java.net.InetSocketAddress;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Random;
import net.spy.memcached.CASResponse;
import net.spy.memcached.ConnectionFactoryBuilder;
import net.spy.memcached.ConnectionFactoryBuilder.Protocol;
import net.spy.memcached.MemcachedClient;
import net.spy.memcached.auth.AuthDescriptor;
import net.spy.memcached.auth.PlainCallbackHandler;

/** Exercises spymemcached. Arguments: TEXT|BINARY PORT [USER PASSWORD] */
public final class Spy {
    public static void main(String[] args) throws Exception {
        var settings = new ConnectionFactoryBuilder().setProtocol(Protocol.valueOf(args[0]));
        settings.setOpTimeout(30_000).setAuthWaitTime(30_000).setDaemon(true);
        if (args.length > 2) {
            var login = new PlainCallbackHandler(args[2], args[3]);
            settings.setAuthDescriptor(new AuthDescriptor(new String[] {"PLAIN"}, login));
        }
        var server = new InetSocketAddress("127.0.0.1", Integer.parseInt(args[1]));
        var cache = new MemcachedClient(settings.build(), List.of(server));
        values(cache);
        conditions(cache);
        many(cache);
        same("1.6.45", cache.getVersions().get(server));
        same(true, Long.parseLong(cache.getStats().get(server).get("cmd_set")) > 0);
        System.out.println("done");
    }

    private static void values(MemcachedClient cache) throws Exception {
        var blob = new byte[300_000];
        new Random(1).nextBytes(blob);
        for (Object value : List.of("text", "", 42, 1.5, List.of("a"), "\r\nEND\r\n", blob)) {
            same(true, cache.set("value", 0, value).get());
            same(value, cache.get("value"));
        }
        same(null, cache.get("absent"));
        same(true, cache.touch("value", 100).get());
        same(false, cache.touch("absent", 100).get());
    }

    private static void conditions(MemcachedClient cache) throws Exception {
        same(false, cache.replace("word", 0, "x").get());
        same(true, cache.add("word", 0, "b").get());
        same(false, cache.add("word", 0, "x").get());
        same(true, cache.append("word", "c").get() && cache.prepend("word", "a").get());
        var read = cache.gets("word");
        same("abc", read.getValue());
        same(CASResponse.OK, cache.cas("word", read.getCas(), "first"));
        same(CASResponse.EXISTS, cache.cas("word", read.getCas(), "second"));
        same(true, cache.delete("word").get());
        same(false, cache.delete("word").get());
        same(CASResponse.NOT_FOUND, cache.cas("word", read.getCas(), "third"));
        same(-1L, cache.incr("count", 5));
        same(10L, cache.incr("count", 5, 10));
        same(15L, cache.incr("count", 5, 10));
        same(12L, cache.decr("count", 3));
    }

    private static void many(MemcachedClient cache) throws Exception {
        Map<String, Object> items = new HashMap<>();
        for (int number = 0; number < 300; number++) {
            items.put("many:" + number, "value " + number);
        }
        items.forEach((key, value) -> cache.set(key, 100, value));
        same(items, cache.getBulk(items.keySet()));
        same(true, cache.flush().get());
        same(Map.of(), cache.getBulk(items.keySet()));
    }

    private static void same(Object expected, Object actual) {
        if (!Objects.deepEquals(expected, actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
