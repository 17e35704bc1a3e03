import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryNTimes;

/** Works one InterProcessMutex by commands on stdin, and answers each with a line. */
public class Mutex {
    public static void main(String[] args) throws Exception {
        try (CuratorFramework curator =
                CuratorFrameworkFactory.newClient(args[0], new RetryNTimes(5, 200))) {
            curator.start();
            InterProcessMutex mutex = new InterProcessMutex(curator, args[1]);
            BufferedReader commands = new BufferedReader(new InputStreamReader(System.in));
            for (String command; (command = commands.readLine()) != null; ) {
                if (command.equals("release")) {
                    mutex.release();
                    System.out.println("released");
                } else {
                    long seconds = command.equals("try") ? 0 : 60;
                    System.out.println(mutex.acquire(seconds, TimeUnit.SECONDS) ? "held" : "busy");
                }
            }
        }
    }
}
