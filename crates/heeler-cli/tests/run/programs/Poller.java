import java.io.File;
import java.net.Socket;
import java.util.concurrent.Phaser;

/** Polls on one thread while the main thread idles, as a framework's does. */
public class Poller {
    static void fetchOrders(int port) throws Exception {
        try (Socket socket = new Socket("127.0.0.1", port)) {
            socket.getInputStream().read();
        }
    }

    /**
     * With a port, it hangs on that port, and with "deadlock" on two monitors. Otherwise its first
     * run dies and its second works.
     */
    static void poll(String[] args) throws Exception {
        System.out.println("polled");
        if (args.length > 0 && args[0].equals("deadlock")) {
            new Thread(() -> transfer("b", "a"), "refunds").start();
            transfer("a", "b");
        }
        if (args.length > 0) fetchOrders(Integer.parseInt(args[0]));
        if (new File("has-died").createNewFile()) throw new OutOfMemoryError("pretended");
        while (true) {
            Thread.sleep(50);
            System.out.println("polled");
        }
    }

    static final Phaser BOTH_HOLD_ONE = new Phaser(2);

    static void transfer(Object from, Object to) {
        synchronized (from) {
            BOTH_HOLD_ONE.arriveAndAwaitAdvance();
            synchronized (to) {}
        }
    }

    public static void main(String[] args) throws Exception {
        new Thread(() -> {
            try {
                poll(args);
            } catch (Exception error) {
                throw new RuntimeException(error);
            }
        }, "poller").start();
        Thread.sleep(Long.MAX_VALUE);
    }
}
