import java.util.ArrayList;
import java.util.List;
import java.util.StringJoiner;
import java.util.concurrent.CompletableFuture;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;

/** Redisson's side of the lock benchmark. */
final class Bench {
    private final RedissonClient redisson;

    Bench(RedissonClient redisson) {
        this.redisson = redisson;
    }

    /**
     * Takes and releases locks for {@code millis}. Lists the time taken and then each turn's wait,
     * in microseconds.
     *
     * @param names {@code shared} for one name, else a name for each caller
     * @param options {@code fenced}, and {@code blocking} in place of the asynchronous API
     */
    String run(String names, int callers, long millis, List<String> options) {
        long started = System.nanoTime();
        long end = started + millis * 1_000_000;
        List<Caller> all = new ArrayList<>();
        for (int id = 0; id < callers; id++) {
            String name = names.equals("shared") ? "bench:shared" : "bench:" + id;
            boolean fenced = options.contains("fenced");
            RLock lock = fenced ? redisson.getFencedLock(name) : redisson.getLock(name);
            all.add(new Caller(lock, id, end));
        }
        for (Caller caller : all) {
            if (options.contains("blocking")) {
                new Thread(caller::runBlocking).start();
            } else {
                caller.runAsync();
            }
        }
        all.forEach(caller -> caller.done.join());
        StringJoiner times = new StringJoiner(" ");
        times.add(Long.toString((System.nanoTime() - started) / 1000));
        for (Caller caller : all) {
            caller.done.join().forEach(wait -> times.add(wait.toString()));
        }
        return times.toString();
    }

    private static final class Caller {
        final CompletableFuture<List<Long>> done = new CompletableFuture<>();
        private final List<Long> waits = new ArrayList<>();
        private final RLock lock;
        private final long id;
        private final long end;

        Caller(RLock lock, long id, long end) {
            this.lock = lock;
            this.id = id;
            this.end = end;
        }

        void runBlocking() {
            try {
                for (long began; (began = System.nanoTime()) < end; ) {
                    lock.lock();
                    waits.add((System.nanoTime() - began) / 1000);
                    lock.unlock();
                }
                done.complete(waits);
            } catch (RuntimeException failure) {
                done.completeExceptionally(failure);
            }
        }

        void runAsync() {
            long began = System.nanoTime();
            if (began >= end) {
                done.complete(waits);
                return;
            }
            lock.lockAsync(id)
                    .thenCompose(locked -> {
                        waits.add((System.nanoTime() - began) / 1000);
                        return lock.unlockAsync(id);
                    })
                    .whenComplete((unlocked, failure) -> {
                        if (failure == null) {
                            runAsync();
                        } else {
                            done.completeExceptionally(failure);
                        }
                    });
        }
    }
}
