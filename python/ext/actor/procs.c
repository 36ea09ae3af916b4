/* A node's procs: its requests to the host agent, and the agent's events.
 *
 * A death goes from the host's thread straight to the node, so that it never waits for the GIL
 * (M3). Python gets each event afterwards, as a message to `proc_events`. */
#include "actor/objects.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "host/activity.h"

static danaus_bytes bytes_of(const char *text) {
    return (danaus_bytes){(void *)text, text ? strlen(text) : 0};
}

/* Lines are dropped when Python is a whole mailbox behind. */
static void tell_python(NodeObject *node, int kind, uint64_t proc, uint64_t number,
                        danaus_bytes text, danaus_bytes detail) {
    danaus_address address = danaus_port_address(node->proc_events);
    uint64_t numbers[] = {proc, number};
    danaus_bytes parts[] = {{numbers, sizeof numbers}, text, detail};
    danaus_envelope envelope = {.nodes = &address.node,
                                .count = 1,
                                .port = address.port,
                                .tag = (uint64_t)kind,
                                .parts = parts,
                                .part_count = DN_COUNT(parts)};
    (void)danaus_send(node->node, &envelope);
}

/* The detail has the fields of danaus.actor._errors.Account. */
static void report_end(NodeObject *node, const danaus_proc_event *event) {
    char host[HOST_NAME_MAX + 1] = "";
    (void)gethostname(host, HOST_NAME_MAX);
    const char *tail = event->tail && !event->requested ? event->tail : "";
    char *text = dn_format("proc %s (host %s, pid %d) %s%s%s", event->name, host, event->pid,
                           event->text, *tail ? "\nIts last lines of stderr:\n" : "", tail);
    char *detail = NULL;
    int size = asprintf(&detail, "%d%c%d%c%s%c%c%s", event->pid, 0, event->signal, 0, event->text,
                        0, 0, tail);
    danaus_cause cause = {.kind = event->requested ? DANAUS_CAUSE_STOPPED : DANAUS_CAUSE_DIED,
                          .text = text,
                          .detail = {size < 0 ? NULL : detail, size < 0 ? 0 : (size_t)size}};
    danaus_proc_ended(node->node, event->id, &cause);
    tell_python(node, DANAUS_PROC_ENDED, event->id, cause.kind, bytes_of(text), cause.detail);
    free(cause.detail.data);
    free(text);
}

static void on_event(void *node, const danaus_proc_event *event) {
    if (event->kind == DANAUS_PROC_ENDED) {
        report_end(node, event);
        return;
    }
    uint64_t number = event->kind == DANAUS_PROC_STARTED ? (uint64_t)event->pid : event->window_ns;
    tell_python(node, (int)event->kind, event->id, number, bytes_of(event->text),
                bytes_of(event->name));
}

void dn_procs_open(NodeObject *node) {
    pthread_rwlock_init(&node->host_lock, NULL);
    node->proc_events = danaus_port_open(node->node);
    node->host = danaus_host_open(on_event, node);
}

static void close_host(NodeObject *node, bool reopen) {
    pthread_rwlock_wrlock(&node->host_lock);
    danaus_host *host = node->host;
    node->host = host && reopen ? danaus_host_open(on_event, node) : NULL;
    pthread_rwlock_unlock(&node->host_lock);
    if (host)
        danaus_host_close(host);
}

void dn_procs_close(NodeObject *node) {
    close_host(node, false);
}

PyObject *dn_procs_dismiss_agent(NodeObject *node, PyObject *Py_UNUSED(unused)) {
    if (!dn_node_check(node))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    close_host(node, true);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static void end_proc(NodeObject *node, uint64_t proc, uint64_t grace_ns) {
    pthread_rwlock_rdlock(&node->host_lock);
    if (node->host)
        danaus_host_stop(node->host, proc, grace_ns);
    pthread_rwlock_unlock(&node->host_lock);
}

void dn_procs_on_stop(void *node, uint64_t proc) {
    uint64_t grace_ns = ((NodeObject *)node)->exit_timeout_ns;
    end_proc(node, proc, grace_ns);
    tell_python(node, DN_PROC_STOPPING, proc, grace_ns, bytes_of(NULL), bytes_of(NULL));
}

/* From a tuple of bytes to an array that ends with NULL, for the caller to give to PyMem_Free. */
static int convert_strings(PyObject *tuple, void *strings) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return 0;
    char **result = *(char ***)strings = (char **)PyMem_Calloc((size_t)count + 1, sizeof *result);
    if (!result) {
        PyErr_NoMemory();
        return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++)
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, i), &result[i], NULL) < 0)
            return 0;
    return 1;
}

static int convert_optional_bytes(PyObject *bytes, void *string) {
    return bytes == Py_None || PyBytes_AsStringAndSize(bytes, (char **)string, NULL) == 0;
}

static danaus_status start_proc(NodeObject *node, const danaus_proc_options *options) {
    PyThreadState *thread = PyEval_SaveThread();
    pthread_rwlock_rdlock(&node->host_lock);
    danaus_status status = node->host ? danaus_host_spawn(node->host, options) : DANAUS_ECLOSED;
    bool closed = !node->host;
    pthread_rwlock_unlock(&node->host_lock);
    PyEval_RestoreThread(thread);
    if (closed)
        PyErr_SetString(PyExc_RuntimeError, "cannot start a proc: this client has been shut down");
    else if (status)
        dn_raise(status);
    return status;
}

PyObject *dn_procs_start(NodeObject *node, PyObject *args, PyObject *keywords) {
    static char *names[] = {"listener",
                            "id",
                            "name",
                            "program",
                            "argv",
                            "env",
                            "cwd",
                            "template_key",
                            "payload",
                            "cpus",
                            "cpu_nodes",
                            "memory_nodes",
                            "output_path",
                            "tail_lines",
                            "forward_output",
                            "start_idle_ns",
                            "frozen_ns",
                            "owner_frozen_ns",
                            NULL};
    danaus_proc_options options = {.size = sizeof options};
    char **argv = NULL, **env = NULL;
    Py_ssize_t payload_size;
    int listener, forward;
    bool started = false;
    if (dn_node_check(node) &&
        PyArg_ParseTupleAndKeywords(
            args, keywords, "iKsyO&O&O&O&y#zzzO&IpKKK", names, &listener, &options.id,
            &options.name, &options.program, convert_strings, &argv, convert_strings, &env,
            convert_optional_bytes, &options.cwd, convert_optional_bytes, &options.template_key,
            &options.payload, &payload_size, &options.cpus, &options.cpu_nodes,
            &options.memory_nodes, convert_optional_bytes, &options.stdout_path,
            &options.tail_lines, &forward, &options.start_idle_ns, &options.frozen_ns,
            &options.owner_frozen_ns)) {
        options.listener = &listener;
        options.argv = (const char *const *)argv;
        options.env = (const char *const *)env;
        options.payload_size = (size_t)payload_size;
        options.stderr_path = options.stdout_path;
        options.forward_output = forward;
        started = start_proc(node, &options) == DANAUS_OK;
    }
    PyMem_Free((void *)argv);
    PyMem_Free((void *)env);
    return started ? Py_NewRef(Py_None) : NULL;
}

PyObject *dn_procs_end(NodeObject *node, PyObject *args) {
    uint64_t proc, grace_ns;
    if (!PyArg_ParseTuple(args, "KK", &proc, &grace_ns) || !dn_node_check(node))
        return NULL;
    end_proc(node, proc, grace_ns);
    Py_RETURN_NONE;
}

PyObject *dn_procs_kill(NodeObject *node, PyObject *args) {
    uint64_t proc;
    const char *cause;
    if (!PyArg_ParseTuple(args, "Ky", &proc, &cause) || !dn_node_check(node))
        return NULL;
    pthread_rwlock_rdlock(&node->host_lock);
    if (node->host)
        danaus_host_kill(node->host, proc, cause);
    pthread_rwlock_unlock(&node->host_lock);
    Py_RETURN_NONE;
}

PyObject *dn_procs_fate(NodeObject *node, PyObject *args) {
    danaus_address actor;
    if (!PyArg_ParseTuple(args, "KK", &actor.node, &actor.port) || !dn_node_check(node))
        return NULL;
    danaus_message *fate = danaus_fate(node->node, actor);
    if (!fate)
        Py_RETURN_NONE;
    PyObject *cause = dn_cause_to_python(&fate->cause);
    danaus_message_free(fate);
    return cause;
}

PyObject *dn_procs_activity(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    /* With the GIL, or handing it over would count as another thread's work. */
    return PyLong_FromUnsignedLongLong(dn_activity(getpid()));
}

PyObject *dn_procs_stream(NodeObject *node, PyObject *args) {
    uint64_t proc, window_ns;
    int on;
    if (!PyArg_ParseTuple(args, "KpK", &proc, &on, &window_ns) || !dn_node_check(node))
        return NULL;
    pthread_rwlock_rdlock(&node->host_lock);
    if (node->host)
        danaus_host_stream(node->host, proc, on, window_ns);
    pthread_rwlock_unlock(&node->host_lock);
    Py_RETURN_NONE;
}

PyObject *dn_procs_flush(NodeObject *node, PyObject *timeout) {
    uint64_t timeout_ns;
    if (!dn_convert_timeout(timeout, &timeout_ns) || !dn_node_check(node))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pthread_rwlock_rdlock(&node->host_lock);
    bool flushed = node->host && danaus_host_flush(node->host, timeout_ns) == DANAUS_OK;
    pthread_rwlock_unlock(&node->host_lock);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(flushed);
}

PyObject *dn_procs_agent_pid(NodeObject *node, PyObject *Py_UNUSED(unused)) {
    if (!dn_node_check(node))
        return NULL;
    pthread_rwlock_rdlock(&node->host_lock);
    int pid = node->host ? danaus_host_agent_pid(node->host) : 0;
    pthread_rwlock_unlock(&node->host_lock);
    return PyLong_FromLong(pid);
}
