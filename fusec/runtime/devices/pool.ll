; Shares a kernel's blocks among threads, without the interpreter. Python's own C functions stand in for the system's.
;
; A seat is IDLE (0), INVITED (1), WORKING (2) or ASLEEP (3). Only its worker goes to WORKING or ASLEEP, and only the
; pool's owner to INVITED. An invitation that is not taken up is withdrawn, so no call waits for a thread to start.
;
; A kernel polls its thread's watch. Through that, the main thread runs Python's signal handlers now and then. If one
; raises, the call's stop flag is set, all threads leave the kernel at their next look, and the call fails.
;
; Every function is nounwind: on Windows, LLVM's loader aborts on the unwind tables that any other would get.

; A seat has its state, the lock that it sleeps on, and on lines of their own its next block and the end of its blocks.
%Seat = type { i64, ptr, [14 x i64], i64, i64, [14 x i64] }
; The kernel, its parameters, the threads, how many blocks are taken at once, the call's stop flag and the caller's core.
%Job = type { ptr, ptr, i64, i64, ptr, i32 }
; The polls until the next look, the function that looks, the call's stop flag, the time of the last look, and
; whether the thread may take the GIL.
%Watch = type { i64, ptr, ptr, i64, i1 }

@owned = internal global i64 0, align 128
@nap_lock = internal global ptr null ; never released
@job = internal global %Job zeroinitializer, align 128
@seats = internal global [$MOST_THREADS x %Seat] zeroinitializer, align 128
@spare_scratch = internal global [$MOST_THREADS x ptr] zeroinitializer, align 128
@main_thread = internal global i32 0 ; the low half of its identifier, which is all that Windows has
@resets = internal global i64 0
@fork_error = internal global ptr null
@fork_message = private constant [48 x i8] c"a signal handler forked in the middle of a call\00"

$CORES
$CLOCK
declare ptr @PyEval_SaveThread() nounwind
declare void @PyEval_RestoreThread(ptr) nounwind
declare i32 @PyGILState_Ensure() nounwind
declare void @PyGILState_Release(i32) nounwind
declare i32 @PyErr_CheckSignals() nounwind
declare ptr @PyErr_NoMemory() nounwind
declare void @PyErr_SetString(ptr, ptr) nounwind
declare i32 @PyThread_get_thread_ident() nounwind
declare ptr @PyMem_RawMalloc(i64) nounwind
declare void @PyMem_RawFree(ptr) nounwind
declare ptr @PyThread_allocate_lock() nounwind
declare i32 @PyThread_acquire_lock(ptr, i32) nounwind
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32) nounwind
declare void @PyThread_release_lock(ptr) nounwind
declare i64 @PyThread_start_new_thread(ptr, ptr) nounwind
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
declare i64 @llvm.smin.i64(i64, i64)

; For a caller that holds the GIL.
define i32 @fusec_run_without_gil(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads) nounwind {
  %thread = call ptr @PyEval_SaveThread()
  %succeeded = call i32 @fusec_run(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %succeeded
}

; Gives 0 if it has set a Python exception.
define i32 @fusec_run(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads) nounwind {
  %succeeded = call i32 @run(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads, i1 true)
  ret i32 %succeeded
}

; For a caller that cannot pass an exception on. It never takes the GIL, and gives 0 if memory has run out.
define i32 @fusec_run_outside_python(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads) nounwind {
  %succeeded = call i32 @run(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads, i1 false)
  ret i32 %succeeded
}

; While one call has the pool, others run on their own threads alone.
define internal i32 @run(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads, i1 %may_take_gil) nounwind {
  %stop = alloca i32
  %watch = alloca %Watch
  store i32 0, ptr %stop
  call void @start_watch(ptr %watch, ptr %stop, i1 %may_take_gil)
  %scratch = call ptr @take_scratch()
  %none = icmp eq ptr %scratch, null
  br i1 %none, label %failed, label %choose
choose:
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %claim, label %alone
claim:
  %claimed = cmpxchg ptr @owned, i64 0, i64 1 acquire monotonic
  %is_ours = extractvalue { i64, i1 } %claimed, 1
  br i1 %is_ours, label %together, label %alone
together:
  call void @share(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads, ptr %scratch, ptr %watch, ptr %stop)
  store atomic i64 0, ptr @owned release, align 8
  br label %done
alone:
  %start = call ptr @aligned(ptr %scratch)
  call void %kernel(ptr %parameters, i64 0, i64 %blocks, ptr %start, ptr %watch)
  br label %done
done:
  call void @give_scratch(ptr %scratch)
  %stopped = load i32, ptr %stop
  %succeeded = xor i32 %stopped, 1
  ret i32 %succeeded
failed:
  br i1 %may_take_gil, label %raise, label %give_up
give_up:
  ret i32 0
raise:
  %gil = call i32 @PyGILState_Ensure()
  call ptr @PyErr_NoMemory()
  call void @PyGILState_Release(i32 %gil)
  ret i32 0
}

; Before the first run, and in the child of a fork, which has none of the workers.
define void @fusec_reset(i32 %main_thread, ptr %fork_error) nounwind {
  store i32 %main_thread, ptr @main_thread
  store ptr %fork_error, ptr @fork_error
  %resets = load i64, ptr @resets
  %more_resets = add i64 %resets, 1
  store i64 %more_resets, ptr @resets
  %lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr @nap_lock
  %bytes = mul i64 $MOST_THREADS, 256
  call void @llvm.memset.p0.i64(ptr @seats, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr @owned
  ret void
}

define internal void @share(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads, ptr %scratch, ptr %watch, ptr %stop) nounwind {
entry:
  %turns = mul i64 %threads, $TURNS_A_THREAD
  %fewer = sdiv i64 %blocks, %turns
  %grain = add i64 %fewer, 1
  %with_kernel = insertvalue %Job poison, ptr %kernel, 0
  %with_parameters = insertvalue %Job %with_kernel, ptr %parameters, 1
  %with_threads = insertvalue %Job %with_parameters, i64 %threads, 2
  %with_grain = insertvalue %Job %with_threads, i64 %grain, 3
  %with_stop = insertvalue %Job %with_grain, ptr %stop, 4
  %core = call i32 @current_core()
  %job = insertvalue %Job %with_stop, i32 %core, 5
  store %Job %job, ptr @job
  br label %deal
deal:
  %number = phi i64 [0, %entry], [%dealt, %deal]
  %first = phi i64 [0, %entry], [%end, %deal]
  %dealt = add i64 %number, 1
  %scaled = mul i64 %blocks, %dealt
  %end = udiv i64 %scaled, %threads
  %next_field = getelementptr %Seat, ptr @seats, i64 %number, i32 3
  %end_field = getelementptr %Seat, ptr @seats, i64 %number, i32 4
  store atomic i64 %first, ptr %next_field monotonic, align 8
  store i64 %end, ptr %end_field
  %more_seats = icmp slt i64 %dealt, %threads
  br i1 %more_seats, label %deal, label %invite
invite:
  %guest = phi i64 [1, %deal], [%invited, %invite]
  %guest_seat = getelementptr %Seat, ptr @seats, i64 %guest
  call void @invite(ptr %guest_seat)
  %invited = add i64 %guest, 1
  %more_guests = icmp slt i64 %invited, %threads
  br i1 %more_guests, label %invite, label %work
work:
  call void @work(i64 0, ptr %scratch, ptr %watch)
  br label %collect
collect:
  %worker = phi i64 [1, %work], [%collected, %collect]
  %worker_seat = getelementptr %Seat, ptr @seats, i64 %worker
  call void @collect(ptr %worker_seat, ptr %watch)
  %collected = add i64 %worker, 1
  %more_workers = icmp slt i64 %collected, %threads
  br i1 %more_workers, label %collect, label %done
done:
  ret void
}

; Adjacent blocks share data, so a thread goes through its own in order before it helps the other seats.
define internal void @work(i64 %own, ptr %scratch, ptr %watch) nounwind {
entry:
  %job = load %Job, ptr @job
  %kernel = extractvalue %Job %job, 0
  %parameters = extractvalue %Job %job, 1
  %threads = extractvalue %Job %job, 2
  %grain = extractvalue %Job %job, 3
  %stop = extractvalue %Job %job, 4
  %start = call ptr @aligned(ptr %scratch)
  br label %take
take:
  %number = phi i64 [%own, %entry], [%number, %run], [%neighbour, %move]
  %next_field = getelementptr %Seat, ptr @seats, i64 %number, i32 3
  %end_field = getelementptr %Seat, ptr @seats, i64 %number, i32 4
  %first = atomicrmw add ptr %next_field, i64 %grain monotonic
  %last = load i64, ptr %end_field
  %exists = icmp slt i64 %first, %last
  br i1 %exists, label %run, label %move
run:
  %past = add i64 %first, %grain
  %end = call i64 @llvm.smin.i64(i64 %past, i64 %last)
  call void %kernel(ptr %parameters, i64 %first, i64 %end, ptr %start, ptr %watch)
  %is_stopped = call i1 @is_set(ptr %stop)
  br i1 %is_stopped, label %done, label %take
move:
  %after = add i64 %number, 1
  %neighbour = urem i64 %after, %threads
  %is_round = icmp eq i64 %neighbour, %own
  br i1 %is_round, label %done, label %take
done:
  ret void
}

; A seat whose thread could not be started never answers.
define internal void @invite(ptr %seat) nounwind {
  %lock_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %lock = load ptr, ptr %lock_field
  %before = atomicrmw xchg ptr %seat, i64 1 acq_rel
  %is_empty = icmp eq ptr %lock, null
  br i1 %is_empty, label %prepare, label %check
prepare:
  %new_lock = call ptr @PyThread_allocate_lock()
  %no_lock = icmp eq ptr %new_lock, null
  br i1 %no_lock, label %done, label %start
start:
  call i32 @PyThread_acquire_lock(ptr %new_lock, i32 1)
  store ptr %new_lock, ptr %lock_field
  call i64 @PyThread_start_new_thread(ptr @serve, ptr %seat)
  br label %done
check:
  %was_asleep = icmp eq i64 %before, 3
  br i1 %was_asleep, label %wake, label %done
wake:
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; After a while it naps, in case the worker needs this core. A worker's last block may be long, so it keeps watch.
define internal void @collect(ptr %seat, ptr %watch) nounwind {
entry:
  cmpxchg ptr %seat, i64 1, i64 0 acquire acquire
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more_spins, %spin], [%spins, %nap]
  %state = load atomic i64, ptr %seat acquire, align 8
  %is_working = icmp eq i64 %state, 2
  br i1 %is_working, label %wait, label %done
wait:
  %is_early = icmp slt i64 %spins, $SPINS
  br i1 %is_early, label %spin, label %nap
spin:
  $PAUSE
  %more_spins = add i64 %spins, 1
  br label %look
nap:
  %lock = load ptr, ptr @nap_lock
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 20, i32 0)
  call i1 @check_watch(ptr %watch)
  br label %look
done:
  ret void
}

define internal void @serve(ptr %seat) nounwind {
entry:
  %watch = alloca %Watch
  %given_up = alloca i1024
  store i1024 0, ptr %given_up
  %address = ptrtoint ptr %seat to i64
  %offset = sub i64 %address, ptrtoint (ptr @seats to i64)
  %number = udiv i64 %offset, 256
  %lock_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %lock = load ptr, ptr %lock_field
  %scratch = call ptr @PyMem_RawMalloc(i64 $SCRATCH_BYTES)
  %none = icmp eq ptr %scratch, null
  br i1 %none, label %quit, label %look
look:
  %spins = phi i64 [0, %entry], [0, %work], [0, %accept], [%more_spins, %spin], [0, %doze], [0, %sleep]
  %state = load atomic i64, ptr %seat monotonic, align 8
  %is_invited = icmp eq i64 %state, 1
  br i1 %is_invited, label %accept, label %wait
accept:
  %accepted = cmpxchg ptr %seat, i64 1, i64 2 acquire monotonic
  %is_wanted = extractvalue { i64, i1 } %accepted, 1
  br i1 %is_wanted, label %work, label %look
work:
  %core_field = getelementptr %Job, ptr @job, i64 0, i32 5
  %core = load i32, ptr %core_field
  call void @leave_core(i32 %core, ptr %given_up)
  %stop_field = getelementptr %Job, ptr @job, i64 0, i32 4
  %stop = load ptr, ptr %stop_field
  call void @start_watch(ptr %watch, ptr %stop, i1 false)
  call void @work(i64 %number, ptr %scratch, ptr %watch)
  store atomic i64 0, ptr %seat release, align 8
  br label %look
wait:
  %is_early = icmp slt i64 %spins, $SPINS
  br i1 %is_early, label %spin, label %doze
spin:
  $PAUSE
  %more_spins = add i64 %spins, 1
  br label %look
doze:
  %dozed = cmpxchg ptr %seat, i64 0, i64 3 acq_rel monotonic
  %may_sleep = extractvalue { i64, i1 } %dozed, 1
  br i1 %may_sleep, label %sleep, label %look
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %look
quit:
  ret void
}

define internal void @start_watch(ptr %watch, ptr %stop, i1 %may_take_gil) nounwind {
  %with_stop = insertvalue %Watch { i64 $FIRST_POLLS, ptr @check_watch, ptr null, i64 0, i1 false }, ptr %stop, 2
  %fresh = insertvalue %Watch %with_stop, i1 %may_take_gil, 4
  store %Watch %fresh, ptr %watch
  ret void
}

; Gives whether the call must stop. The quicker a kernel's polls come, the more of them pass before the next look.
define internal i1 @check_watch(ptr %watch) nounwind {
entry:
  %stop_field = getelementptr %Watch, ptr %watch, i64 0, i32 2
  %time_field = getelementptr %Watch, ptr %watch, i64 0, i32 3
  %stop = load ptr, ptr %stop_field
  %before = load i64, ptr %time_field
  $READ_CLOCK
  store i64 %now, ptr %time_field
  %elapsed = sub i64 %now, %before
  %is_quick = icmp ult i64 %elapsed, $QUICK_NANOSECONDS
  %polls = select i1 %is_quick, i64 $QUICK_POLLS, i64 $SLOW_POLLS
  store i64 %polls, ptr %watch
  %was_stopped = call i1 @is_set(ptr %stop)
  br i1 %was_stopped, label %stopped, label %compare
compare:
  %changed_bits = xor i64 %now, %before
  %ticks = lshr i64 %changed_bits, $TICK_BIT
  %has_ticked = icmp ne i64 %ticks, 0
  %has_looked = icmp ne i64 %before, 0
  %is_due = and i1 %has_ticked, %has_looked
  br i1 %is_due, label %identify, label %go_on
identify:
  %thread = call i32 @PyThread_get_thread_ident()
  %main_thread = load i32, ptr @main_thread
  %is_main = icmp eq i32 %thread, %main_thread
  %gil_field = getelementptr %Watch, ptr %watch, i64 0, i32 4
  %may_take_gil = load i1, ptr %gil_field
  %handles_signals = and i1 %is_main, %may_take_gil
  br i1 %handles_signals, label %handle, label %go_on
handle:
  %has_raised = call i1 @handle_signals()
  br i1 %has_raised, label %set_flag, label %go_on
set_flag:
  store atomic i32 1, ptr %stop monotonic, align 4
  br label %stopped
stopped:
  ret i1 true
go_on:
  ret i1 false
}

; Gives whether an exception is set. If a handler forks, the child lacks the workers and cannot finish the call.
define internal i1 @handle_signals() nounwind {
entry:
  %gil = call i32 @PyGILState_Ensure()
  %resets_before = load volatile i64, ptr @resets
  %status = call i32 @PyErr_CheckSignals()
  %has_raised = icmp ne i32 %status, 0
  br i1 %has_raised, label %done, label %returned
returned:
  %resets = load volatile i64, ptr @resets
  %is_child = icmp ne i64 %resets, %resets_before
  br i1 %is_child, label %refuse, label %done
refuse:
  %error = load ptr, ptr @fork_error
  call void @PyErr_SetString(ptr %error, ptr @fork_message)
  br label %done
done:
  %is_failed = phi i1 [true, %entry], [false, %returned], [true, %refuse]
  call void @PyGILState_Release(i32 %gil)
  ret i1 %is_failed
}

define internal i1 @is_set(ptr %flag) nounwind {
  %value = load atomic i32, ptr %flag monotonic, align 4
  %is_set = icmp ne i32 %value, 0
  ret i1 %is_set
}

; Callers' scratch is kept for the next call, whichever thread makes it.
define internal ptr @take_scratch() nounwind {
entry:
  br label %look
look:
  %number = phi i64 [0, %entry], [%next, %more]
  %slot = getelementptr ptr, ptr @spare_scratch, i64 %number
  %spare = atomicrmw xchg ptr %slot, ptr null acquire
  %is_empty = icmp eq ptr %spare, null
  br i1 %is_empty, label %more, label %found
more:
  %next = add i64 %number, 1
  %has_more = icmp slt i64 %next, $MOST_THREADS
  br i1 %has_more, label %look, label %allocate
found:
  ret ptr %spare
allocate:
  %fresh = call ptr @PyMem_RawMalloc(i64 $SCRATCH_BYTES)
  ret ptr %fresh
}

define internal void @give_scratch(ptr %scratch) nounwind {
entry:
  br label %look
look:
  %number = phi i64 [0, %entry], [%next, %more]
  %slot = getelementptr ptr, ptr @spare_scratch, i64 %number
  %stored = cmpxchg ptr %slot, ptr null, ptr %scratch release monotonic
  %is_kept = extractvalue { ptr, i1 } %stored, 1
  br i1 %is_kept, label %done, label %more
more:
  %next = add i64 %number, 1
  %has_more = icmp slt i64 %next, $MOST_THREADS
  br i1 %has_more, label %look, label %free
free:
  call void @PyMem_RawFree(ptr %scratch)
  br label %done
done:
  ret void
}

define internal ptr @aligned(ptr %scratch) nounwind {
  %past = getelementptr i8, ptr %scratch, i64 63
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  ret ptr %start
}
