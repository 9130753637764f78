/* Ways of being stuck that are hard to read. It does what its argument says. */
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define KEEP __attribute__((noinline))

static volatile long counter;
static pthread_mutex_t ledger = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work = PTHREAD_COND_INITIALIZER;

KEEP void *await_work(void *unused) {
    static pthread_mutex_t queue = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&queue);
    for (;;) pthread_cond_wait(&work, &queue);
}

KEEP void *read_own_pipe(void *unused) {
    int ends[2];
    char byte;
    if (pipe(ends) == 0) counter += read(ends[0], &byte, 1);
    return NULL;
}

KEEP void *hold_ledger(void *unused) {
    pthread_mutex_lock(&ledger);
    counter = 1;
    for (;;) sleep(600);
}

KEEP void long_finished(int depth) {
    if (depth > 0) long_finished(depth - 1);
    counter++;
}

/* Its buffer covers the return addresses that long_finished left behind. */
KEEP void wait_over_stale_frames(int length) {
    char *buffer = alloca(length);
    __asm__ volatile("" : : "r"(buffer));
    counter += pause();
}

static void start(int count, void *(*body)(void *), const char *name) {
    pthread_t thread;
    while (count-- > 0) {
        if (pthread_create(&thread, NULL, body, NULL) != 0) exit(2);
        pthread_setname_np(thread, name);
    }
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    setbuf(stdout, NULL);
    if (!strcmp(mode, "crowd")) {
        start(200, await_work, "pool");
        start(3, read_own_pipe, "\033[2Jreader");
        start(1, hold_ledger, "holder");
        while (!counter) usleep(1000);
        pthread_mutex_lock(&ledger);
    } else if (!strcmp(mode, "stale")) {
        long_finished(100);
        wait_over_stale_frames(argc * 400);
    } else if (!strcmp(mode, "headless")) {
        usleep(15000); // So that its threads change while the first inspection watches.
        start(1, read_own_pipe, "reader");
        pthread_exit(NULL);
    } else if (!strcmp(mode, "private")) {
        prctl(PR_SET_DUMPABLE, 0);
        puts("ready");
        pause();
    }
    return 0;
}
