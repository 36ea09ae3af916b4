/* What the files of danaus._quorum share. */
#ifndef DN_EXT_QUORUM_BINDING_H
#define DN_EXT_QUORUM_BINDING_H

#include "common/convert.h"
#include "quorum/member.h"

#define DN_KEYWORD_METHOD(name, function)                                                          \
    {name, (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS, NULL}

/* "O&" converters. The optional ones leave the result alone for None. */
int dn_convert_u32(PyObject *number, void *result);
int dn_convert_u64(PyObject *number, void *result);
int dn_convert_optional_u32(PyObject *number, void *result);
int dn_convert_optional_u64(PyObject *number, void *result);
/* Makes a dn_buffer that borrows from a bytes or str object. */
int dn_convert_view(PyObject *text, void *buffer);

PyObject *dn_bytes_of(const dn_buffer *buffer);
PyObject *dn_text_of(const dn_buffer *buffer);
PyObject *dn_list_of(const dn_batches *numbers);

/* The end of a wait's next slice: a signal that goes to another thread does not interrupt it. */
uint64_t dn_slice_end_ns(uint64_t deadline_ns);
/* Whether a wait that ended with `status` should go on. If a signal handler raised, it does not,
 * and `*status` becomes DANAUS_EINTR. */
bool dn_keep_waiting(danaus_status *status, uint64_t deadline_ns);
/* Raises for `status`, unless a signal handler has. Returns NULL. */
PyObject *dn_raise_unless_raised(danaus_status status);

/* Threads and locks do not survive a fork. */
bool dn_check_process(pid_t owner, const char *what);
void dn_free_object(PyObject *self);

/* A copy of what a member knows, made under its lock, to convert afterwards. */
typedef struct dn_plan_copy {
    uint64_t serial;
    dn_welcome welcome;
    dn_plan plan;
    dn_roster roster; /* empty if its version was known */
} dn_plan_copy;

void dn_plan_copy_make(dn_plan_copy *copy, const dn_member *member, uint64_t known_version);
void dn_plan_copy_free(dn_plan_copy *copy);
/* The tuple (members, joiners, me, index). */
PyObject *dn_roster_to_python(const dn_plan_copy *copy);
PyObject *dn_plan_to_python(const dn_plan_copy *copy, PyObject *roster);
/* An "O&" converter from a Plan to a dn_vote on it. */
int dn_convert_plan(PyObject *plan, void *vote);

int dn_add_plan_types(PyObject *module);
extern PyType_Spec dn_member_spec;
extern PyType_Spec dn_lighthouse_spec;

#endif /* DN_EXT_QUORUM_BINDING_H */
