#include "host/forkable.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

enum { PF_EXITING = 0x4, FIELDS_BEFORE_FLAGS = 7 };

typedef struct fd_path {
    char text[32];
} fd_path;

static fd_path path_of(int fd) {
    fd_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

static bool is_stateless_device(const char *path) {
    static const char *const devices[] = {"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"};
    for (size_t i = 0; i < DN_COUNT(devices); i++)
        if (strcmp(path, devices[i]) == 0)
            return true;
    return false;
}

/* A GPU driver that has started shows here, as its open device. */
static danaus_status check_descriptor(int fd, dn_open_files *files) {
    char target[256] = "";
    struct stat file;
    if (readlink(path_of(fd).text, target, sizeof target - 1) < 0 || fstat(fd, &file) < 0)
        return dn_fail_errno("descriptor %d cannot be examined", fd);
    bool is_file = target[0] == '/' && (S_ISREG(file.st_mode) || S_ISDIR(file.st_mode));
    if (is_file) {
        files->fds = dn_grow(files->fds, &files->capacity, files->count + 1, sizeof *files->fds);
        files->fds[files->count++] = fd;
    } else if (!is_stateless_device(target)) {
        return dn_fail(DANAUS_EINVAL, "it has %s open", target);
    }
    return DANAUS_OK;
}

static danaus_status check_descriptors(int control, dn_open_files *files) {
    DIR *list = opendir("/proc/self/fd");
    if (!list)
        return dn_fail_errno("its descriptors cannot be listed");
    danaus_status status = DANAUS_OK;
    for (struct dirent *entry = readdir(list); entry && !status; entry = readdir(list)) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != control && fd != dirfd(list))
            status = check_descriptor(fd, files);
    }
    closedir(list);
    return status;
}

/* A thread that has been joined is still listed for a moment, but flagged as exiting. */
static bool is_running(const char *thread) {
    char *path = dn_format("/proc/self/task/%s/stat", thread);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    free(path);
    if (fd < 0)
        return errno != ENOENT && errno != ESRCH;
    char line[512] = "";
    ssize_t size = read(fd, line, sizeof line - 1);
    close(fd);
    const char *field = size > 0 ? strrchr(line, ')') : NULL;
    for (int i = 0; field && i < FIELDS_BEFORE_FLAGS; i++)
        field = strchr(field + 1, ' ');
    return field && !(strtoul(field, NULL, 10) & PF_EXITING);
}

static bool has_one_thread(void) {
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks)
        return false;
    int count = 0;
    for (struct dirent *task; (task = readdir(tasks));)
        count += task->d_name[0] != '.' && is_running(task->d_name);
    closedir(tasks);
    return count == 1;
}

/* Some thread pools, such as OpenBLAS's, stop for a fork and start again on demand. */
static bool threads_stop_for_fork(const danaus_fork_hooks *hooks) {
    hooks->before();
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    hooks->in_parent();
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return has_one_thread();
}

danaus_status dn_check_forkable(int control, const danaus_fork_hooks *hooks, dn_open_files *files) {
    danaus_status status = check_descriptors(control, files);
    if (!status && !has_one_thread() && !threads_stop_for_fork(hooks))
        return dn_fail(DANAUS_EINVAL, "it has a second thread");
    return status;
}

void dn_reopen_files(const dn_open_files *files) {
    for (size_t i = 0; i < files->count; i++) {
        int fd = files->fds[i];
        int own = open(path_of(fd).text, fcntl(fd, F_GETFL) & (O_ACCMODE | O_APPEND | O_NONBLOCK));
        if (own < 0)
            continue;
        lseek(own, lseek(fd, 0, SEEK_CUR), SEEK_SET);
        dup3(own, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
        close(own);
    }
}
