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
     * Takes and releases locks for {@code millis}, and lists each turn's wait in microseconds.
     *
     * @param workload {@code shared} for one name, else a name for each caller; with the suffix
     *     {@code -threads} for the blocking API in place of the asynchronous one
     */
    String run(String workload, int callers, long millis) {
        long end = System.nanoTime() + millis * 1_000_000;
        List<Caller> all = new ArrayList<>();
        for (int id = 0; id < callers; id++) {
            String name = workload.startsWith("shared") ? "bench:shared" : "bench:" + id;
            all.add(new Caller(redisson.getLock(name), id, end));
        }
        for (Caller caller : all) {
            if (workload.endsWith("-threads")) {
                new Thread(caller::runBlocking).start();
            } else {
                caller.runAsync();
            }
        }
        StringJoiner waits = new StringJoiner(" ");
        for (Caller caller : all) {
            caller.done.join().forEach(wait -> waits.add(wait.toString()));
        }
        return waits.toString();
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
