; The call from Python: a METH_FASTCALL | METH_KEYWORDS function for `kernel(*arrays)` and `kernel(*arrays, out=array)`.
; It accepts exact, aligned, contiguous NumPy arrays that do not overlap the output, and hands every other call,
; right or wrong, to the general path in Python.
; fastcall.py fills the records, and defines %head (CPython's PyObject) and %counts.

%tuple = type { %head, %counts, [0 x ptr] }  ; the length, and from Python 3.14 a hash; the items
%array = type { %head, ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, rank, shape, strides, base, dtype, flags
%dtype = type { %head, ptr, i8, i8, i8 }  ; scalar type, kind, character code, byte order

; In `extents`, a negative number e stands for the symbolic size at position -1 - e.
%parameter = type { i64, ptr, i64, i64, ptr }  ; position among the buffers, dtype, bytes of an element, rank, extents

; `buffers` and `sizes` hold what binding has fixed, and zeros. The last parameter is the output.
%plan = type { ptr, i64, ptr, i64, ptr, i64, ptr, i64, ptr, ptr }
;   0 kernel, 1 inputs, 2 parameters, 3 buffer count, 4 buffers, 5 size count, 6 sizes, 7 whether to release the GIL,
;   8 the general path, 9 the function that raises for a status

@out_name = external global i8  ; the interned string "out"
@ndarray = external global i8
@uint8 = external global i8
@none = external global i8
@int_format = private constant [2 x i8] c"i\00"

declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @PyArray_SetBaseObject(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @tw_call(ptr, ptr, ptr)

; `self` is a tuple: the plan's address, then whatever the plan points into.
define ptr @tw_fastcall(ptr %self, ptr %arguments, i64 %count, ptr %keywords) {
entry:
  %address.at = getelementptr %tuple, ptr %self, i64 0, i32 2
  %address = load ptr, ptr %address.at
  %plan = call ptr @PyLong_AsVoidPtr(ptr %address)
  %inputs = call i64 @number(ptr %plan, i64 1)
  %parameters = call ptr @pointer(ptr %plan, i64 2)
  %buffer.count = call i64 @number(ptr %plan, i64 3)
  %size.count = call i64 @number(ptr %plan, i64 5)
  %buffers = alloca ptr, i64 %buffer.count
  %sizes = alloca i64, i64 %size.count
  call void @copy_words(ptr %buffers, ptr %plan, i64 4, i64 %buffer.count)
  call void @copy_words(ptr %sizes, ptr %plan, i64 6, i64 %size.count)
  %output = getelementptr %parameter, ptr %parameters, i64 %inputs
  %out = call ptr @out_keyword(ptr %arguments, i64 %count, ptr %keywords)
  %counted = icmp eq i64 %count, %inputs
  %understood = icmp ne ptr %out, null
  %plausible = and i1 %counted, %understood
  %given = icmp ne ptr %out, @none
  br i1 %plausible, label %choose, label %general
choose:
  br i1 %given, label %check.out, label %next
check.out:
  %out.end = call ptr @accept(ptr %output, ptr %out, i32 1281, ptr %buffers, ptr %sizes)  ; contiguous, aligned, writeable
  %out.refused = icmp eq ptr %out.end, null
  br i1 %out.refused, label %general, label %span
span:
  %out.data = call ptr @data(ptr %out)
  br label %next
next:
  %index = phi i64 [ 0, %choose ], [ 0, %span ], [ %index.next, %overlap ]
  %written = phi ptr [ null, %choose ], [ %out.data, %span ], [ %written, %overlap ]
  %written.end = phi ptr [ null, %choose ], [ %out.end, %span ], [ %written.end, %overlap ]
  %more = icmp slt i64 %index, %inputs
  br i1 %more, label %check.input, label %checked
check.input:
  %parameter = getelementptr %parameter, ptr %parameters, i64 %index
  %input = call ptr @pointer(ptr %arguments, i64 %index)
  %end = call ptr @accept(ptr %parameter, ptr %input, i32 257, ptr %buffers, ptr %sizes)  ; contiguous, aligned
  %refused = icmp eq ptr %end, null
  br i1 %refused, label %general, label %overlap
overlap:
  %begin = call ptr @data(ptr %input)
  %below = icmp ult ptr %begin, %written.end
  %above = icmp ult ptr %written, %end
  %aliased = and i1 %below, %above
  %index.next = add i64 %index, 1
  br i1 %aliased, label %general, label %next
checked:
  br i1 %given, label %borrow, label %allocate
borrow:
  call void @Py_IncRef(ptr %out)
  br label %run
allocate:
  %new = call ptr @new_output(ptr %output, ptr %buffers, ptr %sizes)
  %exhausted = icmp eq ptr %new, null
  br i1 %exhausted, label %raised, label %run
run:
  %result = phi ptr [ %out, %borrow ], [ %new, %allocate ]
  %status = call i32 @run(ptr %plan, ptr %buffers, ptr %sizes)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %failed
done:
  ret ptr %result
failed:
  call void @Py_DecRef(ptr %result)
  %raise = call ptr @pointer(ptr %plan, i64 9)
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %raise, ptr @int_format, i32 %status)
  br label %raised
raised:
  ret ptr null
general:
  %fallback = call ptr @pointer(ptr %plan, i64 8)
  %answer = call ptr @PyObject_Vectorcall(ptr %fallback, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %answer
}

; Every field of a plan and of a parameter is one word.
define internal i64 @number(ptr %words, i64 %index) {
  %at = getelementptr i64, ptr %words, i64 %index
  %word = load i64, ptr %at
  ret i64 %word
}

define internal ptr @pointer(ptr %words, i64 %index) {
  %at = getelementptr ptr, ptr %words, i64 %index
  %word = load ptr, ptr %at
  ret ptr %word
}

define internal void @copy_words(ptr %to, ptr %plan, i64 %field, i64 %count) {
  %from = call ptr @pointer(ptr %plan, i64 %field)
  %bytes = mul i64 %count, 8
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  ret void
}

define internal ptr @data(ptr %array) {
  %at = getelementptr %array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %at
  ret ptr %data
}

; The value of `out=`; None without keywords; null if there is any other keyword.
define internal ptr @out_keyword(ptr %arguments, i64 %count, ptr %keywords) {
entry:
  %plain = icmp eq ptr %keywords, null
  br i1 %plain, label %absent, label %length
length:
  %length.at = getelementptr %tuple, ptr %keywords, i64 0, i32 1
  %names = load i64, ptr %length.at
  %single = icmp eq i64 %names, 1
  br i1 %single, label %name, label %other
name:
  %name.at = getelementptr %tuple, ptr %keywords, i64 0, i32 2
  %first = load ptr, ptr %name.at
  %ours = icmp eq ptr %first, @out_name
  br i1 %ours, label %found, label %other
found:
  %value = call ptr @pointer(ptr %arguments, i64 %count)
  ret ptr %value
absent:
  ret ptr @none
other:
  ret ptr null
}

; If `object` suits `parameter` and has `flags`, notes its data and symbolic sizes and gives its end; else null.
define internal ptr @accept(ptr %parameter, ptr %object, i32 %flags, ptr %buffers, ptr %sizes) {
entry:
  %type.at = getelementptr %head, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %exact = icmp eq ptr %type, @ndarray
  br i1 %exact, label %header, label %refuse
header:
  %flags.at = getelementptr %array, ptr %object, i64 0, i32 7
  %has = load i32, ptr %flags.at
  %shared = and i32 %has, %flags
  %flagged = icmp eq i32 %shared, %flags
  %dtype.at = getelementptr %array, ptr %object, i64 0, i32 6
  %dtype = load ptr, ptr %dtype.at
  %wanted.dtype = call ptr @pointer(ptr %parameter, i64 1)
  %code.at = getelementptr %dtype, ptr %dtype, i64 0, i32 3
  %wanted.code.at = getelementptr %dtype, ptr %wanted.dtype, i64 0, i32 3
  %code = load i16, ptr %code.at, align 1  ; the character code and the byte order
  %wanted.code = load i16, ptr %wanted.code.at, align 1
  %typed = icmp eq i16 %code, %wanted.code
  %rank.at = getelementptr %array, ptr %object, i64 0, i32 2
  %rank.short = load i32, ptr %rank.at
  %rank = zext i32 %rank.short to i64
  %wanted.rank = call i64 @number(ptr %parameter, i64 3)
  %ranked = icmp eq i64 %rank, %wanted.rank
  %laid.out = and i1 %flagged, %typed
  %suits = and i1 %laid.out, %ranked
  %shape.at = getelementptr %array, ptr %object, i64 0, i32 3
  %shape = load ptr, ptr %shape.at
  %element = call i64 @number(ptr %parameter, i64 2)
  %extents = call ptr @pointer(ptr %parameter, i64 4)
  br i1 %suits, label %next, label %refuse
next:
  %axis = phi i64 [ 0, %header ], [ %axis.next, %compare ]
  %bytes = phi i64 [ %element, %header ], [ %bytes.next, %compare ]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %extent, label %accept
extent:
  %actual = call i64 @number(ptr %shape, i64 %axis)
  %declared = call i64 @number(ptr %extents, i64 %axis)
  %symbolic = icmp slt i64 %declared, 0
  br i1 %symbolic, label %symbol, label %compare
symbol:  ; the first array that has a size fixes it
  %position = sub i64 -1, %declared
  %size.at = getelementptr i64, ptr %sizes, i64 %position
  %known = load i64, ptr %size.at
  %open = icmp eq i64 %known, 0
  %size = select i1 %open, i64 %actual, i64 %known
  store i64 %size, ptr %size.at
  br label %compare
compare:
  %expected = phi i64 [ %declared, %extent ], [ %size, %symbol ]
  %equal = icmp eq i64 %actual, %expected
  %filled = icmp ne i64 %actual, 0
  %right = and i1 %equal, %filled
  %axis.next = add i64 %axis, 1
  %bytes.next = mul i64 %bytes, %actual
  br i1 %right, label %next, label %refuse
accept:
  %data = call ptr @data(ptr %object)
  call void @pass(ptr %parameter, ptr %data, ptr %buffers)
  %end = getelementptr i8, ptr %data, i64 %bytes
  ret ptr %end
refuse:
  ret ptr null
}

define internal void @pass(ptr %parameter, ptr %data, ptr %buffers) {
  %position = call i64 @number(ptr %parameter, i64 0)
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %position
  store ptr %data, ptr %buffer.at
  ret void
}

; A new 64-byte aligned array, which is a view of a slightly larger one; or null, with an exception set.
define internal ptr @new_output(ptr %parameter, ptr %buffers, ptr %sizes) {
entry:
  %length.at = alloca i64
  %dtype = call ptr @pointer(ptr %parameter, i64 1)
  %element = call i64 @number(ptr %parameter, i64 2)
  %rank = call i64 @number(ptr %parameter, i64 3)
  %extents = call ptr @pointer(ptr %parameter, i64 4)
  %shape = alloca i64, i64 %rank
  br label %next
next:
  %axis = phi i64 [ 0, %entry ], [ %axis.next, %note ]
  %bytes = phi i64 [ %element, %entry ], [ %bytes.next, %note ]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %extent, label %allocate
extent:
  %declared = call i64 @number(ptr %extents, i64 %axis)
  %symbolic = icmp slt i64 %declared, 0
  br i1 %symbolic, label %symbol, label %note
symbol:
  %position = sub i64 -1, %declared
  %size = call i64 @number(ptr %sizes, i64 %position)
  br label %note
note:
  %actual = phi i64 [ %declared, %extent ], [ %size, %symbol ]
  %actual.at = getelementptr i64, ptr %shape, i64 %axis
  store i64 %actual, ptr %actual.at
  %axis.next = add i64 %axis, 1
  %bytes.next = mul i64 %bytes, %actual  ; if this overflows, NumPy refuses the shape below
  br label %next
allocate:
  %length = add i64 %bytes, 63
  store i64 %length, ptr %length.at
  call void @Py_IncRef(ptr @uint8)  ; NumPy takes over a reference to the dtype, and to the base
  %base = call ptr @PyArray_NewFromDescr(ptr @ndarray, ptr @uint8, i32 1, ptr %length.at, ptr null, ptr null, i32 0, ptr null)
  %exhausted = icmp eq ptr %base, null
  br i1 %exhausted, label %failed, label %view
view:
  %start = call ptr @data(ptr %base)
  %address = ptrtoint ptr %start to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, 63
  %data = getelementptr i8, ptr %start, i64 %gap
  %rank.short = trunc i64 %rank to i32
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @PyArray_NewFromDescr(ptr @ndarray, ptr %dtype, i32 %rank.short, ptr %shape, ptr null, ptr %data, i32 1281, ptr null)
  %refused = icmp eq ptr %array, null
  br i1 %refused, label %drop, label %done
done:
  call i32 @PyArray_SetBaseObject(ptr %array, ptr %base)
  call void @pass(ptr %parameter, ptr %data, ptr %buffers)
  ret ptr %array
drop:
  call void @Py_DecRef(ptr %base)
  br label %failed
failed:
  ret ptr null
}

define internal i32 @run(ptr %plan, ptr %buffers, ptr %sizes) {
  %kernel = call ptr @pointer(ptr %plan, i64 0)
  %long = call i64 @number(ptr %plan, i64 7)
  %short = icmp eq i64 %long, 0
  br i1 %short, label %holding, label %releasing
holding:
  %status = call i32 @tw_call(ptr %kernel, ptr %buffers, ptr %sizes)
  ret i32 %status
releasing:
  %thread = call ptr @PyEval_SaveThread()
  %status.released = call i32 @tw_call(ptr %kernel, ptr %buffers, ptr %sizes)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %status.released
}
