// The Go contenders of the lock benchmark, with a name for each caller.
package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"
)

const lease = 30 * time.Second

// A client takes the named lock, and gives the way to release it.
type client func(name string) (release func())

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newRedsync(url string) client {
	locks := redsync.New(goredis.NewPool(redis.NewClient(must(redis.ParseURL(url)))))
	return func(name string) func() {
		mutex := locks.NewMutex(name, redsync.WithExpiry(lease))
		must(0, mutex.Lock())
		return func() { must(mutex.Unlock()) }
	}
}

func newRueidislock(url string) client {
	locks := must(rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption:   rueidis.MustParseURL(url),
		KeyValidity:    lease,
		KeyMajority:    1,
		NoLoopTracking: true,
	}))
	return func(name string) func() {
		_, release, err := locks.WithContext(context.Background(), name)
		return must(release, err)
	}
}

func main() {
	lock := map[string]func(string) client{"redsync": newRedsync, "rueidislock": newRueidislock}[os.Args[1]](os.Args[2])
	fmt.Println("ready")
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		var callers, millis int
		must(fmt.Sscanf(input.Text(), "bench distinct %d %d", &callers, &millis))
		started := time.Now()
		end := started.Add(time.Duration(millis) * time.Millisecond)
		waits := make([][]int64, callers)
		var running sync.WaitGroup
		for id := range callers {
			running.Go(func() {
				name := fmt.Sprint("bench:", id)
				for began := time.Now(); began.Before(end); began = time.Now() {
					release := lock(name)
					waits[id] = append(waits[id], time.Since(began).Microseconds())
					release()
				}
			})
		}
		running.Wait()
		fmt.Println(time.Since(started).Microseconds(), strings.NewReplacer("[", "", "]", "").Replace(fmt.Sprint(waits)))
	}
}
