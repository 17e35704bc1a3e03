import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** The loops of src/workload.rs for Curator. Reads a request per line, and answers in JSON. */
public class CuratorWorkloads implements AutoCloseable {
    private final String address;
    private final String prefix = "/curator/" + UUID.randomUUID();
    private final List<CuratorFramework> clients = new ArrayList<>();
    private final AtomicLong overlaps = new AtomicLong();

    private CuratorWorkloads(String address) {
        this.address = address;
    }

    public static void main(String[] arguments) {
        var input = new BufferedReader(new InputStreamReader(System.in));
        try {
            for (String line; (line = input.readLine()) != null; ) {
                String[] words = line.split(" ");
                long[] n = Arrays.stream(words).skip(1).mapToLong(Long::parseLong).toArray();
                String answer;
                try (var run = new CuratorWorkloads(arguments[0])) {
                    answer = words[0].equals("cycles")
                            ? run.cycles((int) n[0], (int) n[1], (int) n[2], n[3], n[4])
                            : run.handOffs(n[0], n[1], n[2], n[3]);
                }
                System.out.println(answer);
            }
        } catch (Exception error) {
            // Threads that still wait for a lock would keep the JVM alive.
            error.printStackTrace();
            System.exit(1);
        }
    }

    private CuratorFramework connect() throws InterruptedException {
        var client = CuratorFrameworkFactory.newClient(address, new ExponentialBackoffRetry(100, 3));
        clients.add(client);
        client.start();
        client.blockUntilConnected();
        return client;
    }

    private void enter(AtomicInteger room) {
        if (room.getAndIncrement() > 0) {
            overlaps.incrementAndGet();
        }
    }

    private String cycles(int clientCount, int tasks, int names, long leadIn, long length)
            throws Exception {
        var rooms = new AtomicInteger[names];
        Arrays.setAll(rooms, name -> new AtomicInteger());
        for (int client = 0; client < clientCount; client++) {
            connect();
        }
        // Says that the run starts.
        System.out.println("null");
        long start = System.nanoTime() + leadIn;
        long end = start + length;
        var longestWait = new AtomicLong();
        List<Callable<Long>> loops = new ArrayList<>();
        for (var client : clients) {
            for (int task = 0; task < tasks; task++) {
                var mutex = new InterProcessMutex(client, prefix + "-" + task % names);
                var room = rooms[task % names];
                loops.add(() -> {
                    long cycles = 0;
                    for (long asked = System.nanoTime(); asked < end; ) {
                        mutex.acquire();
                        long wait = System.nanoTime() - Math.max(asked, start);
                        enter(room);
                        longestWait.accumulateAndGet(wait, Math::max);
                        room.decrementAndGet();
                        mutex.release();
                        asked = System.nanoTime();
                        cycles += start <= asked && asked < end ? 1 : 0;
                    }
                    return cycles;
                });
            }
        }
        var threads = Executors.newFixedThreadPool(loops.size());
        var running = loops.stream().map(threads::submit).toList();
        Duration cpuBefore = cpuTimeAt(start);
        Duration cpu = cpuTimeAt(end).minus(cpuBefore);
        List<Long> cycles = new ArrayList<>();
        for (var loop : running) {
            cycles.add(loop.get());
        }
        threads.shutdown();
        return "{\"cycles\":%s,\"longest_wait_ms\":%s,\"overlaps\":%s,\"cpu\":{\"client\":[%s,%s]}}"
                .formatted(cycles, longestWait.get() / 1e6, overlaps, cpu.getSeconds(), cpu.getNano());
    }

    /** The JVM measures itself, because its process ID means nothing outside its container. */
    private static Duration cpuTimeAt(long nanoTime) throws InterruptedException {
        TimeUnit.NANOSECONDS.sleep(nanoTime - System.nanoTime());
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow();
    }

    private String handOffs(long leastHold, long mostHold, long leastCount, long length)
            throws Exception {
        var room = new AtomicInteger();
        var holder = new Side(room);
        var waiter = new Side(room);
        holder.acquire().get();
        long end = System.nanoTime() + length;
        List<Double> times = new ArrayList<>();
        // The first wait of each client is left out.
        for (int round = -2; System.nanoTime() < end || round < leastCount; round++) {
            Future<Long> granted = waiter.acquire();
            Thread.sleep(round < 0 ? 20 : ThreadLocalRandom.current().nextLong(leastHold, mostHold));
            long releasing = holder.release().get();
            double time = (granted.get() - releasing) / 1e6;
            if (round >= 0) {
                times.add(time);
            }
            var previous = holder;
            holder = waiter;
            waiter = previous;
        }
        holder.release().get();
        holder.thread.shutdown();
        waiter.thread.shutdown();
        return "{\"hand_offs_ms\":%s,\"overlaps\":%s}".formatted(times, overlaps);
    }

    /** A client with a thread of its own, since the mutex belongs to the thread that took it. */
    private class Side {
        final ExecutorService thread = Executors.newSingleThreadExecutor();
        final InterProcessMutex mutex = new InterProcessMutex(connect(), prefix);
        final AtomicInteger room;

        Side(AtomicInteger room) throws InterruptedException {
            this.room = room;
        }

        /** Gives the time of the grant. */
        Future<Long> acquire() {
            return thread.submit(() -> {
                mutex.acquire();
                long granted = System.nanoTime();
                enter(room);
                return granted;
            });
        }

        /** Gives the time at which the release began. */
        Future<Long> release() {
            return thread.submit(() -> {
                room.decrementAndGet();
                long releasing = System.nanoTime();
                mutex.release();
                return releasing;
            });
        }
    }

    @Override
    public void close() {
        clients.parallelStream().forEach(CuratorFramework::close);
    }
}
