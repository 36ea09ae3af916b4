#include "host/activity.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/wire.h"

/* It answers peers and keeps time whatever the program does. */
#define NODE_THREAD "(danaus-node)"

/* Numbered from the one after the state, in /proc/PID/stat. */
enum { PARENT = 0, MINOR_FAULTS = 6, SYSTEM_TIME = 11 };

typedef struct task {
    pid_t id;
    pid_t parent;
    char state;
    bool is_node;
    uint64_t work; /* page faults and clock ticks */
} task;

static bool read_file(const char *folder, pid_t id, const char *name, char *text, size_t size) {
    char path[96];
    snprintf(path, sizeof path, "%s/%d/%s", folder, id, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, size - 1);
    close(fd);
    text[DN_MAX(length, 0)] = '\0';
    return length > 0;
}

static bool read_task(const char *folder, pid_t id, task *found) {
    char text[1024];
    char *cursor = read_file(folder, id, "stat", text, sizeof text) ? strrchr(text, ')') : NULL;
    if (!cursor || strlen(cursor) < sizeof ") R")
        return false;
    *found = (task){.id = id, .state = cursor[2], .is_node = strstr(text, NODE_THREAD)};
    cursor += strlen(") R");
    for (int field = 0; field <= SYSTEM_TIME; field++) {
        long long value = strtoll(cursor, &cursor, 10);
        if (field == PARENT)
            found->parent = (pid_t)value;
        else if (field >= MINOR_FAULTS)
            found->work += (uint64_t)value;
    }
    return true;
}

/* An array of `task`. */
static dn_buffer list_tasks(const char *folder) {
    dn_buffer tasks = {0};
    DIR *entries = opendir(folder);
    if (!entries)
        return tasks;
    for (struct dirent *entry; (entry = readdir(entries));) {
        task found;
        pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
        if (id > 0 && read_task(folder, id, &found))
            dn_put_bytes(&tasks, &found, sizeof found);
    }
    closedir(entries);
    return tasks;
}

/* A thread that only polls may never be charged a whole tick. */
static uint64_t count_sleeps(const char *folder, pid_t id) {
    static const char label[] = "\nvoluntary_ctxt_switches:";
    char text[8192];
    char *line = read_file(folder, id, "status", text, sizeof text) ? strstr(text, label) : NULL;
    return line ? strtoull(line + strlen(label), NULL, 10) : 0;
}

static uint64_t activity_of_threads(pid_t pid) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d/task", pid);
    dn_buffer list = list_tasks(folder);
    const task *threads = (const task *)list.data;
    uint64_t sum = 0;
    for (size_t i = 0; i < list.size / sizeof *threads; i++) {
        const task *thread = &threads[i];
        if (thread->is_node || thread->id == gettid())
            continue;
        /* It waits for a processor or a disk, which is no fault of its own. */
        bool is_held_up = thread->state == 'R' || thread->state == 'D';
        uint64_t work = is_held_up ? dn_now_ns() : thread->work + count_sleeps(folder, thread->id);
        sum += dn_mix(dn_mix((uint64_t)thread->id) + work);
    }
    dn_buffer_free(&list);
    return sum;
}

static uint64_t activity_of_family(pid_t pid, task *processes, size_t count) {
    uint64_t sum = activity_of_threads(pid);
    for (size_t i = 0; i < count; i++) {
        if (processes[i].parent != pid)
            continue;
        /* The list is no snapshot, so an id that was used again could make a cycle. */
        processes[i].parent = -1;
        sum += activity_of_family(processes[i].id, processes, count);
    }
    return sum;
}

uint64_t dn_activity(pid_t pid) {
    dn_buffer list = list_tasks("/proc");
    /* Where nothing can be seen, nothing is taken for stuck. */
    uint64_t sum = list.size ? activity_of_family(pid, (task *)list.data, list.size / sizeof(task))
                             : dn_now_ns();
    dn_buffer_free(&list);
    return sum;
}

uint64_t dn_sign_of_life(pid_t pid) {
    task process;
    bool is_stopped = read_task("/proc", pid, &process) && process.state == 'T';
    return is_stopped ? process.work + count_sleeps("/proc", pid) : dn_now_ns();
}
