import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.List;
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
 * <p>The argument is a store URL in heeler's form. The properties {@code lease} and {@code sharded}
 * set {@code lockWatchdogTimeout} and {@code shardedSubscriptionMode}.
 */
public final class Peer {
    private static final BufferedReader INPUT =
            new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));

    private final RedissonClient redisson;

    private Peer(RedissonClient redisson) {
        this.redisson = redisson;
    }

    public static void main(String[] args) throws Exception {
        // Whatever happens, Redisson's threads must not keep the process alive.
        try {
            Peer peer = new Peer(connect(args[0]));
            System.out.println("ready");
            for (String line; (line = INPUT.readLine()) != null; ) {
                System.out.println(peer.obey(line.split(" ")));
            }
        } catch (Throwable failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    private static RedissonClient connect(String url) {
        String[] parts = url.split("/");
        String[] servers =
                Arrays.stream(parts[2].split(",")).map(it -> "redis://" + it).toArray(String[]::new);
        Config config = new Config();
        config.setLockWatchdogTimeout(Long.getLong("lease", config.getLockWatchdogTimeout()));
        switch (parts[0]) {
            case "redis:" -> config.useSingleServer().setAddress(url);
            case "redis+sentinel:" -> config.useSentinelServers()
                    .addSentinelAddress(servers)
                    .setMasterName(parts[3])
                    .setCheckSentinelsList(false)
                    .setReadMode(ReadMode.MASTER);
            case "redis+cluster:" -> config.useClusterServers()
                    .addNodeAddress(servers)
                    .setReadMode(ReadMode.MASTER)
                    .setShardedSubscriptionMode(
                            ShardedSubscriptionMode.valueOf(System.getProperty("sharded", "AUTO")));
            default -> throw new IllegalArgumentException(url);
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
            case "campaign" -> Campaign.run(redisson.getFencedLock(name), INPUT);
            case "count" -> {
                return count(name, words[2], Integer.parseInt(words[3]));
            }
            case "bench" -> {
                int callers = Integer.parseInt(words[2]);
                List<String> options = List.of(words).subList(4, words.length);
                return new Bench(redisson).run(name, callers, Long.parseLong(words[3]), options);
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
