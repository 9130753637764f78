import java.io.BufferedReader;
import java.io.IOException;
import java.util.concurrent.TimeUnit;
import org.redisson.api.RFencedLock;

/** A Redisson client of the fault campaign. The campaign's `register` module has the protocol. */
final class Campaign {
    private Campaign() {}

    static void run(RFencedLock lock, BufferedReader input)
            throws IOException, InterruptedException {
        while (true) {
            Long token = take(lock);
            if (token != null) {
                System.out.println("read " + token);
                String[] answer = input.readLine().split(" ");
                Thread.sleep(Long.parseLong(answer[2]));
                long fenced = Long.parseLong(answer[0]) + 1;
                long control = Long.parseLong(answer[1]) + 1;
                System.out.println("write " + fenced + " " + control);
                input.readLine();
            }
            release(lock);
            Thread.sleep(20);
        }
    }

    private static Long take(RFencedLock lock) {
        try {
            return lock.tryLockAndGetToken(2, TimeUnit.SECONDS);
        } catch (RuntimeException storeFailed) {
            return null;
        }
    }

    /** A request that Redisson sent twice counts twice, so one unlock may not be enough. */
    private static void release(RFencedLock lock) {
        try {
            do {
                lock.unlock();
            } while (lock.isHeldByCurrentThread());
        } catch (RuntimeException notHeldOrStoreFailed) {
            // The next turn goes ahead either way.
        }
    }
}
