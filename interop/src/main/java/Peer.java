import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.StringJoiner;
import org.redisson.Redisson;
import org.redisson.api.RBucket;
import org.redisson.api.RFencedLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;
import org.redisson.config.ReadMode;
import org.redisson.config.ShardedSubscriptionMode;

/**
 * Works Redisson's locks on commands from stdin, and answers each with one line.
 *
 * <p>Arguments: a server's URL, and {@code standalone}, {@code cluster} (which uses sharded
 * channels) or {@code classic-cluster}.
 */
public final class Peer {
    private final RedissonClient redisson;

    private Peer(RedissonClient redisson) {
        this.redisson = redisson;
    }

    public static void main(String[] args) throws Exception {
        // Whatever happens, Redisson's threads must not keep the process alive.
        try {
            Peer peer = new Peer(connect(args[0], args[1]));
            System.out.println("ready");
            var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
            for (String line; (line = input.readLine()) != null; ) {
                System.out.println(peer.obey(line.split(" ")));
            }
        } catch (Throwable failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    private static RedissonClient connect(String url, String layout) {
        Config config = new Config();
        if (layout.equals("standalone")) {
            config.useSingleServer().setAddress(url);
        } else {
            boolean classic = layout.equals("classic-cluster");
            config.useClusterServers()
                    .addNodeAddress(url)
                    .setReadMode(ReadMode.MASTER)
                    .setShardedSubscriptionMode(
                            classic ? ShardedSubscriptionMode.OFF : ShardedSubscriptionMode.AUTO);
        }
        return Redisson.create(config);
    }

    private Object obey(String[] words) throws Exception {
        String name = words[1];
        switch (words[0]) {
            case "lock" -> redisson.getLock(name).lock();
            case "unlock" -> redisson.getLock(name).unlock();
            case "try" -> {
                return redisson.getLock(name).tryLock();
            }
            case "force" -> {
                return redisson.getLock(name).forceUnlock();
            }
            case "count" -> {
                return count(name, words[2], Integer.parseInt(words[3]));
            }
            case "bench" -> {
                int callers = Integer.parseInt(words[2]);
                return new Bench(redisson).run(name, callers, Long.parseLong(words[3]));
            }
            default -> throw new IllegalArgumentException(words[0]);
        }
        return "done";
    }

    /** Adds to a counter in two steps under the lock, and lists each turn as value:token. */
    private String count(String name, String counterKey, int turns) throws InterruptedException {
        RFencedLock lock = redisson.getFencedLock(name);
        RBucket<String> counter = redisson.getBucket(counterKey, StringCodec.INSTANCE);
        StringJoiner log = new StringJoiner(" ");
        for (int turn = 0; turn < turns; turn++) {
            long token = lock.lockAndGetToken();
            long value = Long.parseLong(counter.get()) + 1;
            counter.set(Long.toString(value));
            lock.unlock();
            log.add(value + ":" + token);
            // Redisson has no fairness, and both sides should get turns.
            Thread.sleep(1);
        }
        return log.toString();
    }
}
