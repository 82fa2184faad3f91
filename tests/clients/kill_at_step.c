/*
 * Preloaded into an install, it sends KILL_SIGNAL to the whole process group just before step KILL_AT_STEP.
 *
 * A step is one of a process's first three calls of one of the functions below, so each phase is stopped
 * both as it starts and part-way through. The processes count together, by the size of the file STEP_LOG.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/types.h>
#include <unistd.h>

static void step(void) {
    int log = open(getenv("STEP_LOG"), O_WRONLY | O_APPEND);
    if (write(log, ".", 1) != 1) abort();
    if (lseek(log, 0, SEEK_CUR) == atoi(getenv("KILL_AT_STEP"))) kill(0, atoi(getenv("KILL_SIGNAL")));
    close(log);
}

#define WATCH(name, parameters, arguments)                          \
    int name parameters {                                           \
        static int calls;                                           \
        if (++calls <= 3) step();                                   \
        return ((int(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }

WATCH(mkdir, (const char* path, mode_t mode), (path, mode))
WATCH(mkdirat, (int at, const char* path, mode_t mode), (at, path, mode))
WATCH(fchmodat, (int at, const char* path, mode_t mode, int flags), (at, path, mode, flags))
WATCH(flock, (int file, int operation), (file, operation))
WATCH(fchmod, (int file, mode_t mode), (file, mode))
WATCH(fsync, (int file), (file))
WATCH(dlclose, (void* library), (library))
WATCH(rename, (const char* from, const char* to), (from, to))
WATCH(unlinkat, (int at, const char* path, int flags), (at, path, flags))
