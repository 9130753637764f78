/* A job that prints a line and then does what its first argument says. */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))

static volatile unsigned long counter;
static pthread_mutex_t ledger = PTHREAD_MUTEX_INITIALIZER;

static int connect_to(const char *port) {
    struct sockaddr_in peer = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    peer.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&peer, sizeof peer) != 0) exit(2);
    return fd;
}

KEEP void spin_for_ever(void) {
    for (;;) counter++;
}

KEEP void read_reply(int fd) {
    char byte;
    counter += recv(fd, &byte, 1, 0);
}

KEEP void take_ledger(void) {
    counter += pthread_mutex_lock(&ledger);
}

static void exit_if_interrupted(int result) {
    if (result < 0 && errno == EINTR) exit(3);
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    char byte;
    printf("ready\n");
    if (!strcmp(mode, "tick")) {
        for (int tick = 0; tick < 25; tick++) {
            usleep(100000);
            printf("tick\n");
        }
    } else if (!strcmp(mode, "spin")) {
        spin_for_ever();
    } else if (!strcmp(mode, "socket")) {
        read_reply(connect_to(argv[2]));
    } else if (!strcmp(mode, "lock")) {
        take_ledger();
        take_ledger();
    } else {
        struct pollfd socket = {.fd = connect_to(argv[2]), .events = POLLIN};
        struct timeval minute = {.tv_sec = 60};
        int result;
        setsockopt(socket.fd, SOL_SOCKET, SO_RCVTIMEO, &minute, sizeof minute);
        do {
            if (!strcmp(mode, "timed-read")) result = recv(socket.fd, &byte, 1, 0);
            else result = poll(&socket, 1, strcmp(mode, "poll") ? 0 : 60000);
            exit_if_interrupted(result);
        } while (result == 0);
    }
    return 0;
}
