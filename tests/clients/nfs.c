/*
 * Preloaded into an installer, it makes every file system behave as NFS does:
 *
 * - A file that is removed while it is open stays as .nfsXXXX, which can then be neither removed nor
 *   left behind by rmdir. It counts as open in this process, its parent and the process NFS_READER.
 * - Two names cannot be exchanged.
 * - A lock on a folder holds on one host only, and each process has a host to itself.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A filter, as the installer makes this system call without the C library. */
__attribute__((constructor)) static void refuse_rename_flags(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat2, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[4])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) abort();
}

static int is_open(const struct stat* file) {
    char pattern[128];
    glob_t links;
    int found = 0;
    snprintf(pattern, sizeof pattern, "/proc/{self,%d,%s}/{exe,fd/*}", getppid(), getenv("NFS_READER") ?: "self");
    if (glob(pattern, GLOB_BRACE, NULL, &links)) return 0;
    for (size_t i = 0; i < links.gl_pathc; ++i) {
        struct stat other;
        found |= !stat(links.gl_pathv[i], &other) && other.st_dev == file->st_dev && other.st_ino == file->st_ino;
    }
    globfree(&links);
    return found;
}

/* The client removes such a file once it is closed. Here that happens when its folder is to go. */
static void remove_closed_files(int at, const char* path) {
    DIR* folder = fdopendir(openat(at, path, O_RDONLY | O_DIRECTORY));
    if (!folder) return;
    for (struct dirent* entry; (entry = readdir(folder));) {
        if (!strncmp(entry->d_name, ".nfs", 4)) unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}

int unlinkat(int at, const char* path, int flags) {
    struct stat file;
    if (flags & AT_REMOVEDIR) {
        remove_closed_files(at, path);
    } else if (!fstatat(at, path, &file, AT_SYMLINK_NOFOLLOW) && S_ISREG(file.st_mode) && is_open(&file)) {
        const char* name = basename(path);
        char hidden[PATH_MAX];
        if (!strncmp(name, ".nfs", 4)) return errno = EBUSY, -1;
        snprintf(hidden, sizeof hidden, "%.*s.nfs%024lx", (int)(name - path), path, (unsigned long)file.st_ino);
        return renameat(at, path, at, hidden);
    }
    return syscall(SYS_unlinkat, at, path, flags);
}

int unlink(const char* path) { return unlinkat(AT_FDCWD, path, 0); }

int rmdir(const char* path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

int flock(int descriptor, int operation) {
    struct stat file;
    if (!fstat(descriptor, &file) && S_ISDIR(file.st_mode)) return 0;
    if ((fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY) return errno = EBADF, -1;
    return syscall(SYS_flock, descriptor, operation);
}
