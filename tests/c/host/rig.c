#include "rig.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

static void record(void *context, const danaus_proc_event *event) {
    rig *test = context;
    pthread_mutex_lock(&test->lock);
    history *proc = &test->procs[event->id % MAX_PROCS];
    if (event->kind == DANAUS_PROC_STARTED) {
        proc->starts++;
        proc->pid = event->pid;
    } else if (event->kind == DANAUS_PROC_ENDED) {
        proc->ends++;
        proc->cause = dn_strdup(event->text);
        proc->tail = dn_strdup(event->tail);
        proc->signal = event->signal;
        proc->exit_status = event->exit_status;
        proc->requested = event->requested;
    } else {
        dn_put_bytes(&proc->lines[event->kind == DANAUS_PROC_STDERR], event->text,
                     strlen(event->text));
        proc->window_ns = event->window_ns;
    }
    pthread_mutex_unlock(&test->lock);
}

int rig_set_up(void **state) {
    rig *test = *state = dn_alloc(1, sizeof *test);
    pthread_mutex_init(&test->lock, NULL);
    const char *temporary = getenv("TMPDIR");
    snprintf(test->folder, sizeof test->folder, "%s/danaus-XXXXXX", temporary ? temporary : "/tmp");
    test->host = danaus_host_open(record, test);
    return mkdtemp(test->folder) ? 0 : -1;
}

int rig_tear_down(void **state) {
    rig *test = *state;
    danaus_host_close(test->host);
    int repeats = 0;
    for (history *proc = test->procs; proc < test->procs + MAX_PROCS; proc++) {
        repeats += proc->starts > 1 || proc->ends > 1;
        free(proc->cause);
        free(proc->tail);
        dn_buffer_free(&proc->lines[0]);
        dn_buffer_free(&proc->lines[1]);
    }
    DIR *files = opendir(test->folder);
    if (files) {
        for (struct dirent *file; (file = readdir(files));)
            unlink(path_in(test, file->d_name));
        closedir(files);
    }
    rmdir(test->folder);
    free(test);
    return repeats;
}

uint64_t spawn(rig *test, danaus_proc_options options) {
    options.size = sizeof options;
    options.id = ++test->last_id;
    options.cwd = options.cwd ? options.cwd : test->folder;
    assert_true(options.id < MAX_PROCS);
    assert_int_equal(danaus_host_spawn(test->host, &options), DANAUS_OK);
    return options.id;
}

const char *own_path(void) {
    static char path[PATH_MAX];
    return realpath("/proc/self/exe", path);
}

void be_patient(uint64_t deadline_ns) {
    assert_true(dn_now_ns() < deadline_ns);
    poll(NULL, 0, 2);
}

static history snapshot(rig *test, uint64_t id) {
    pthread_mutex_lock(&test->lock);
    history proc = test->procs[id];
    pthread_mutex_unlock(&test->lock);
    return proc;
}

pid_t await_start(rig *test, uint64_t id) {
    AWAIT(snapshot(test, id).starts || snapshot(test, id).ends);
    assert_true(snapshot(test, id).pid > 0);
    return snapshot(test, id).pid;
}

const history *await_end(rig *test, uint64_t id) {
    AWAIT(snapshot(test, id).ends);
    return &test->procs[id];
}

const char *streamed(rig *test, uint64_t id, int output) {
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    dn_buffer *lines = &test->procs[id].lines[output];
    dn_put_u8(lines, 0);
    lines->size--;
    return (const char *)lines->data;
}

enum { SCRATCH_BYTES = 4096 };

static char *scratch(void) {
    static char texts[8][SCRATCH_BYTES];
    static size_t next;
    return memset(texts[next++ % DN_COUNT(texts)], 0, SCRATCH_BYTES);
}

const char *path_in(const rig *test, const char *name) {
    char *path = scratch();
    snprintf(path, SCRATCH_BYTES, "%s/%s", test->folder, name);
    return path;
}

static const char *read_file(const char *path) {
    char *text = scratch();
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return "";
    ssize_t size = read(fd, text, SCRATCH_BYTES - 1);
    close(fd);
    return size < 0 ? "" : text;
}

const char *contents(const rig *test, const char *name) {
    return read_file(path_in(test, name));
}

long await_number(const rig *test, const char *name) {
    AWAIT(strchr(contents(test, name), '\n'));
    return strtol(contents(test, name), NULL, 10);
}

void write_number(const char *path, long number) {
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dprintf(fd, "%ld\n", number);
    close(fd);
}

bool is_alive(pid_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    const char *after_name = strrchr(read_file(path), ')');
    return after_name && !strchr("ZX", after_name[2]);
}

void await_death(pid_t pid) {
    AWAIT(!is_alive(pid));
}

size_t count_descriptors(pid_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *list = opendir(path);
    size_t count = 0;
    if (list) {
        while (readdir(list))
            count++;
        closedir(list);
    }
    return count;
}
