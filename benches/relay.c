// The floor of the benchmarks: a relay that only copies bytes.
//
// It parses nothing. Each client gets a connection of its own to one server, so a request costs two
// reads and two writes, however many arrive with it.
// Build: cc -O2 -o relay relay.c
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

static const char USAGE[] = "usage: relay PORT SERVER_PORT\nBoth are on 127.0.0.1.";

static int poller;
static char bytes[256 << 10];

static void die(const char *why) { fprintf(stderr, "relay: %s\n", why); exit(2); }

static struct sockaddr_in loopback(const char *port) {
    return (struct sockaddr_in){AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}, {0}};
}

static void watch(int from, int to) {
    setsockopt(from, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    epoll_ctl(poller, EPOLL_CTL_ADD, from, &(struct epoll_event){EPOLLIN, {.u64 = (uint64_t)from << 32 | to}});
}

// Writes block, which is safe with clients and servers that always read.
static void pass(int from, int to) {
    ssize_t len = recv(from, bytes, sizeof bytes, MSG_DONTWAIT);
    if (len < 0 && errno == EAGAIN) return;
    if (len > 0 && write(to, bytes, len) == len) return;
    // The other end is closed at its own event, so that no event meets a number that is used again.
    shutdown(to, SHUT_RDWR);
    close(from);
}

int main(int argc, char **argv) {
    if (argc != 3) die(USAGE);
    signal(SIGPIPE, SIG_IGN);
    struct sockaddr_in own = loopback(argv[1]), server = loopback(argv[2]);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&own, sizeof own) || listen(listener, 4096)) die("cannot listen");
    poller = epoll_create1(0);
    watch(listener, 0);
    for (;;) {
        struct epoll_event ready[256];
        for (int i = 0, count = epoll_wait(poller, ready, 256, -1); i < count; i++) {
            int from = ready[i].data.u64 >> 32, to = (int)ready[i].data.u64;
            if (from != listener) {
                pass(from, to);
                continue;
            }
            from = accept(listener, NULL, NULL), to = socket(AF_INET, SOCK_STREAM, 0);
            if (from < 0 || connect(to, (struct sockaddr *)&server, sizeof server)) die("cannot connect");
            watch(from, to), watch(to, from);
        }
    }
}
